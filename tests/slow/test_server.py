import asyncio
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
import torch
from safetensors.torch import load_file

from envhub.client import TrainableModel, Trajectory
from serving import in_process, in_thread

pytestmark = pytest.mark.slow

GO = [{"role": "user", "content": "Go"}]


async def submitted(url, name, jobs, steps):
    async with TrainableModel(name, url) as model:
        reply = await model.openai_client().chat.completions.create(model=name, messages=GO, n=4, seed=0, max_tokens=8)
        group = [Trajectory([choice.completion_id], choice.index) for choice in reply.choices]
        settings = {"groups_per_step": 1, "learning_rate": 1e-4, "loss": "cispo"}
        return [(await model.submit([group] * steps, **settings))["id"] for _ in range(jobs)]


async def finished(url, name, jobs, folder):
    async with TrainableModel(name, url) as model:
        steps = [step["step"] for job in jobs async for step in model.steps(job)]
        return steps, load_file(await model.download(folder / name) / "adapter_model.safetensors")


def test_after_kill_9_every_accepted_job_is_applied_exactly_once(tiny_model, tmp_path):
    serve, jobs, killed_at = ("--model", tiny_model, "-o", "max_lag=1000"), None, []
    for target in (10, 70):
        with in_process(*serve) as (url, process):
            jobs = jobs or asyncio.run(submitted(url, "broken", 3, 50))
            while (step := httpx.get(f"{url}/v1/models/broken", trust_env=False).json()["step"]) < target:
                time.sleep(0.01)
            process.send_signal(signal.SIGKILL)
            killed_at.append(step)
    with in_process(*serve) as (url, _):
        steps, broken = asyncio.run(finished(url, "broken", jobs, tmp_path))
        _, whole = asyncio.run(finished(url, "whole", asyncio.run(submitted(url, "whole", 3, 50)), tmp_path))
    assert max(killed_at) < 140 and steps == list(range(1, 151))
    torch.testing.assert_close(broken, whole, atol=1e-6, rtol=0)


def test_schemathesis_finds_no_server_error(tiny_model, tmp_path):
    with in_thread(tiny_model, max_tokens=2, max_context=300) as (url, _):
        [job] = asyncio.run(submitted(url, "known", 1, 1))
        # Real names, so that requests get past the first lookup.
        (tmp_path / "schemathesis.toml").write_text(
            f'[parameters]\nname = "known"\njob = "{job}"\n"body.model" = "known"\n'
        )
        options = "--checks not_a_server_error --max-examples 25 --seed 0 --phases examples,coverage,fuzzing"
        options += " --exclude-tag tinker"  # It has a test of its own.
        options += " --exclude-method DELETE"  # It would take away the model that the other requests need.
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{url}/openapi.json", *options.split()]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and re.search(r"\d+ generated", done.stdout), done.stdout[-5000:] + done.stderr


def spoiled(value):
    """Yield copies of a JSON value, each with one part replaced by something of another type."""
    yield from (odd for odd in (None, 1, "", [[]], {"type": {}}) if odd != value)
    if isinstance(value, dict):
        yield from (value | {key: odd} for key, part in value.items() for odd in spoiled(part))
    elif isinstance(value, list):
        yield from ([*value[:at], odd, *value[at + 1 :]] for at, part in enumerate(value) for odd in spoiled(part))


def test_no_spoiled_part_of_a_request_is_a_server_error(tiny_model):
    """Schemathesis cannot reach these parts, which the manual describes only as objects."""
    schema = {"type": "object", "properties": {"a": {"enum": ["b"]}}}
    requests = {
        "responses": {
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": "Go"}]},
                {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
                {"type": "function_call", "call_id": "c", "name": "up", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "c", "output": "Done"},
            ],
            "tools": [{"type": "function", "name": "up", "strict": True, "parameters": schema}],
            "tool_choice": {"type": "function", "name": "up"},
        },
        "messages": {
            "system": [{"type": "text", "text": "Be brief"}],
            "messages": [
                {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "up", "input": {}}]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "Done"}]},
            ],
            "tools": [{"name": "up", "input_schema": schema}],
        },
        "chat/completions": {
            "messages": GO,
            "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        },
    }
    with in_thread(tiny_model, max_tokens=1) as (url, _), httpx.Client(base_url=url, trust_env=False) as http:
        for route, request in requests.items():
            bodies = [request, *(body for body in spoiled(request) if isinstance(body, dict))]
            statuses = [http.post(f"/v1/{route}", json={"model": tiny_model} | body).status_code for body in bodies]
            failed = [body for body, status in zip(bodies, statuses, strict=True) if status not in (200, 400)]
            assert statuses[0] == 200 and not failed


def test_the_server_samples_on_vllm_from_each_models_own_adapter(small_vllm_url):
    async def main(url):
        async with TrainableModel("a", url) as model, TrainableModel("b", url):

            async def chat(name, **request):
                client = model.openai_client()
                return await client.chat.completions.create(model=name, messages=GO, max_tokens=4, seed=0, **request)

            for _ in range(2):
                group = [Trajectory([one.completion_id], one.index) for one in (await chat("a", n=2)).choices]
                assert (await model.train([group], learning_rate=1e-3))["steps"][0]["logprob_gap"] < 1e-3
            streamed = [chunk async for chunk in await chat("a", stream=True, temperature=0)]
            plain = (await chat("a", temperature=0)).choices[0].message.content
            assert "".join(chunk.choices[0].delta.content or "" for chunk in streamed) == plain
            with httpx.Client(base_url=f"{small_vllm_url}/v1", trust_env=False) as vllm:  # As after its restart.
                for loaded in [one for one in vllm.get("/models").json()["data"] if one["parent"]]:
                    vllm.post("/unload_lora_adapter", json={"lora_name": loaded["id"]})
            replies = [await chat(name, temperature=0, logprobs=True) for name in ("a", "a@0", "b")]
            return [reply.choices[0].logprobs.content[0].logprob for reply in replies]

    with in_thread(None, vllm_url=small_vllm_url) as (url, _):
        trained, first, other = asyncio.run(main(url))
    assert first == pytest.approx(other, abs=1e-4) and abs(trained - first) > 1e-2
