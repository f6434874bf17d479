import sys

import pytest

from hub.packages import offline


@pytest.fixture(autouse=True)
def index(tmp_path, monkeypatch):
    """The only folder that dependencies can come from. What a test imports is forgotten after it."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield offline(monkeypatch, tmp_path)
    for name in [name for name in sys.modules if name.startswith("hubtest")]:
        del sys.modules[name]


@pytest.fixture
def acme(tmp_path, cli):
    """The folder of an empty registry that has been added."""
    (tmp_path / "acme").mkdir()
    cli("registry", "add", "acme", tmp_path / "acme")
    return tmp_path / "acme"


@pytest.fixture
def untried(monkeypatch):
    """Installs skip their trial load, which starts a Python each time."""
    monkeypatch.setattr("envhub.hub.installing.install.try_loading", lambda manifest, runtime: None)
