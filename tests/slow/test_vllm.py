import json
import shutil
from contextlib import closing
from pathlib import Path

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file

import envhub
from endpoints import serve
from envhub.store.database import Store
from envhub.store.episodes import read_episodes
from envhub.store.runs import RunLog
from envhub_trainer import train
from envhub_trainer.backends.checkpoints import ADAPTER_FILES
from envhub_trainer.sampling.vllm.client import VllmClient
from toy_envs import Vowels

pytestmark = pytest.mark.slow

SMALL = {"groups": 1, "group_size": 4, "max_tokens": 6, "eval_tasks": 2, "learning_rate": 3e-4, "progress": False}


def test_three_steps_agree_with_the_learner_and_move_the_served_model(vllm_url):
    result = train(Vowels, vllm_url=vllm_url, steps=4, temperature=0.9, **SMALL)
    with Store() as store:
        steps = RunLog(store, result.run).steps()
        tokens = read_episodes(store, result.run, "train", 4)[0].trajectory.calls[1].tokens
    # Step N + 1 samples from the adapter of update N, so four steps check three updates.
    assert all(steps[step]["grad_norm"] > 0 for step in (1, 2, 3))
    assert max(metrics["logprob_gap"] for metrics in steps.values()) == result.logprob_gap < 1e-3
    assert tokens.version == 3 and result.tokens["tree"] < result.tokens["flat"]
    with closing(VllmClient(vllm_url)) as client:
        assert len(httpx.get(f"{vllm_url}/v1/models", trust_env=False).json()["data"]) == 1
        client.load_adapter("trained", result.adapter)
        base, trained = (
            client.logprobs(name, [*tokens.prompt, *tokens.sampled][:24]) for name in (result.model, "trained")
        )
        client.unload_adapter("trained")
    assert max(abs(one - other) for one, other in zip(base, trained, strict=True)) > 0.05


def test_the_command_trains_tic_tac_toe_on_the_server(vllm_url, cli):
    code, out, err = cli(
        "train", "tic-tac-toe", "--vllm-url", vllm_url, "--steps", 1, "--groups", 1, "--group-size", 2, "-n", 1
    )
    assert code == 0 and f"sampling on {vllm_url}" in err and "illegal" in out


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("stale", "still answers as the adapter of step 1"), ("other", "not running the adapter"), ("inert", "the base")],
)
def test_a_wrong_adapter_stops_the_run(small_vllm_url, tmp_path, fault, cause):
    def swapped(folder):
        if fault == "stale":
            return folder.replace("step-00000002", "step-00000001")
        # The checkpoint's mark as unflushed may go at any moment, so only the adapter is copied.
        *_, file = (Path(shutil.copy(Path(folder, name), tmp_path)) for name in ADAPTER_FILES)
        change = {"other": torch.neg, "inert": torch.zeros_like}[fault]
        save_file({name: change(one) if "lora_B" in name else one for name, one in load_file(file).items()}, file)
        return str(file.parent)

    def tamper(path, body, _):
        if path == "/v1/load_lora_adapter" and body["lora_path"].endswith("step-00000002"):
            body["lora_path"] = swapped(body["lora_path"])
        answer = httpx.request(
            "POST" if body else "GET", small_vllm_url + path, json=body, timeout=300, trust_env=False
        )
        return answer.status_code, answer.text

    with serve(tamper) as proxy, pytest.raises(envhub.EnvhubError, match=cause):
        train(Vowels, vllm_url=proxy, steps=3, run="tampered", **SMALL | {"learning_rate": 3e-3})
    with Store() as store:
        assert list(RunLog(store, "tampered").steps()) == [1, 2]


def test_evaluation_on_the_server_equals_that_of_the_local_model(vllm_url, cli):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    models = ("-m", f"{model}@{vllm_url}/v1", "-m", model)
    code, out, _ = cli("eval", "tic-tac-toe", *models, "-n", 8, "--max-tokens", 6, "--json")
    served, local = json.loads(out)["results"]
    assert code == 0 and served["errors"] == 0 and served["player"]["kind"] == "endpoint"
    assert all(served[key] == local[key] for key in ("reward", "metrics", "turns", "input_tokens", "output_tokens"))
    assert cli("verify", served["id"])[0] == 0


def test_the_servers_context_limit_truncates_an_evaluated_episode(vllm_url):
    class Long(Vowels):
        def respond(self, message):
            return envhub.Step("word " * 3000)

    model = f"HuggingFaceTB/SmolLM2-135M-Instruct@{vllm_url}/v1"
    [result] = envhub.evaluate(Long, model, n=1, max_tokens=2, progress=False).results
    assert (result.scores.truncated, result.scores.errors) == (1, 0)
