import secrets
import time
from functools import cached_property

import anthropic
import httpx
import openai
import pytest

from envhub.sdk.trajectory import Tokens
from serving import in_thread

KEYS = {"ann-" + "a" * 16: "ann", "bob-" + "b" * 16: "bob"}


@pytest.fixture(scope="package")
def server(tiny_model, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENVHUB_HOME", str(tmp_path_factory.mktemp("server")))
        with in_thread(tiny_model, KEYS, max_lag=2, max_tokens=8, max_queued_jobs=3, lora_rank=8) as running:
            yield running


class User:
    """One key, with a new model."""

    def __init__(self, url, key):
        self.url, self.key, self.name = url, key, f"m{secrets.token_hex(4)}"
        self.http = httpx.Client(
            base_url=f"{url}/v1", headers={"authorization": f"Bearer {key}"}, trust_env=False, timeout=60
        )
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
        assert self.http.post("/models", json={"name": self.name}).status_code == 201

    @cached_property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, api_key=self.key, max_retries=0)

    def respond(self, **request):
        return self.openai.responses.create(**{"model": self.name, "input": "Go"} | request)

    def message(self, **request):
        usual = {"model": self.name, "messages": [{"role": "user", "content": "Go"}], "max_tokens": 8}
        return self.anthropic.messages.create(**usual | request)

    def chat(self, **request):
        usual = {"model": self.name, "messages": [{"role": "user", "content": "Go"}]}
        return self.openai.chat.completions.create(**usual | request)

    def group(self, size=2, **request):
        choices = self.chat(n=size, **request).choices
        return [{"completions": [choice.completion_id], "reward": choice.index} for choice in choices]

    def submit(self, groups, key=None, **settings):
        headers = {"Idempotency-Key": key} if key else {}
        return self.http.post(f"/models/{self.name}/jobs", json={"groups": groups, **settings}, headers=headers)

    def train(self, groups, **settings):
        return self.wait(self.submit(groups, **{"learning_rate": 0.01} | settings).json()["id"])

    def wait(self, job):
        self.http.get(f"/jobs/{job}/steps")
        return self.http.get(f"/jobs/{job}").json()

    def info(self):
        return self.http.get(f"/models/{self.name}").json()


@pytest.fixture
def ann(server):
    return User(server[0], next(iter(KEYS)))


@pytest.fixture
def bob(server):
    return User(server[0], list(KEYS)[1])


class Script:
    """Stands in for a model that would write `replies`, which a random one never does. It notes each prompt."""

    def __init__(self, tokenizer):
        self.tokenizer, self.replies, self.prompts = tokenizer, [], []

    def sample(self, adapter, request):
        self.prompts.append(self.tokenizer.decode(request.prompt))
        ids = (*self.tokenizer.encode(self.replies.pop(0), add_special_tokens=False), self.tokenizer.eos_token_id)
        for token in ids if request.on_token else ():
            request.on_token(token, -1.0)
            time.sleep(1e-4)  # So that the stream goes out in pieces.
        return Tokens(request.prompt, ids, (-1.0,) * len(ids), 0)


@pytest.fixture
def script(server, monkeypatch):
    completer = server[1].completer
    monkeypatch.setattr(completer.shared_model, "sample", (script := Script(completer.renderer.tokenizer)).sample)
    return script
