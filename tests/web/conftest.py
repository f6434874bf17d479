import shutil

import pytest
from fastapi.testclient import TestClient

from envhub.web.app import create_app
from web.sample import fill


@pytest.fixture(scope="session")
def _filled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENVHUB_HOME", str(folder))
        return folder, fill()


@pytest.fixture
def sample(_filled, home):
    """A copy of the sample store, as this test's own."""
    shutil.copytree(_filled[0], home)
    return _filled[1]


@pytest.fixture
def client():
    with TestClient(create_app(), base_url="http://127.0.0.1") as client:
        yield client
