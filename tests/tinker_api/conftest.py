import pytest

from serving import in_thread
from tinker_clients import BOB, KEYS, OFFLINE, User


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="package")
def server(tiny_model, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENVHUB_HOME", str(tmp_path_factory.mktemp("tinker")))
        # The budget is small, so that a request takes several trees.
        limits = {"token_budget": 16, "max_context": 64, "max_in_flight": 16}
        with in_thread(tiny_model, KEYS, lora_rank=8, dtype="float32", **limits) as running:
            yield running


@pytest.fixture
def ann(server, tiny_model):
    with (user := User(server[0], tiny_model)).service:
        yield user


@pytest.fixture
def bob(server, tiny_model):
    with (user := User(server[0], tiny_model, BOB)).service:
        yield user
