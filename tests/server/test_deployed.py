"""`serve --model` with a run, an adapter's folder or an export."""

import json
import shutil

import httpx
import peft
import pytest
import transformers
from safetensors.torch import load_file, save_file

import parcel_agent
from desk import REQUESTS, USUAL, Desk, as_request
from envhub_trainer import train
from envhub_trainer.export.folder import export
from serving import in_thread
from stored_runs import recorded


@pytest.fixture
def run(tiny_model):
    small = {"steps": 1, "groups": 1, "max_tokens": 8, "eval_tasks": 1, "learning_rate": 0.05, "dtype": "float32"}
    return lambda **more: train(Desk, model=tiny_model, run="desk", lora_rank=4, progress=False, **small | more)


def ask(url, seen, **more):
    request = as_request(seen, **{"model": "desk", "max_tokens": 8, "return_tokens": True} | more)
    return httpx.post(f"{url}/v1/chat/completions", json=request, trust_env=False, timeout=60).json()["choices"][0]


@pytest.mark.parametrize("source", ["run", "adapter", "peft", "merged"])
def test_a_served_run_gives_the_full_request_the_reply_that_was_scored(run, source, tmp_path, caplog):
    adapter = run(compact=True).adapter
    train(Desk, model="run:desk@0", run="start", steps=0, max_tokens=8, eval_tasks=1, progress=False)
    checks = (recorded("desk", 1, "held-out"), recorded("start", 0, "held-out"))
    scored, untrained = (episodes[0].trajectory.calls[0].tokens for _, episodes in checks)
    model = {"run": "run:desk", "adapter": adapter}.get(source) or export("desk", tmp_path / "out", source).folder
    asking = {"model": str(model), "temperature": 0} if source == "merged" else {}
    with in_thread(str(model), dtype="float32") as (url, _):
        tokens = ask(url, USUAL, **asking)["tokens"]
        assert (tuple(tokens["prompt"]), tuple(tokens["sampled"])) == (scored.prompt, scored.sampled)
        assert scored.sampled != untrained.sampled and "in full" not in caplog.text
        for other, cause in (("another prompt", "another system prompt"), ("fewer tools", "other tools")):
            assert len(ask(url, REQUESTS[other], **asking)["tokens"]["prompt"]) > len(scored.prompt)
            assert caplog.text.count(cause) == 1


def test_a_served_run_keeps_its_grammar_and_leaves_the_base_model_as_it_was(run, tiny_model):
    run(compact=True, constrain=True)
    with in_thread("run:desk", dtype="float32") as (url, _), httpx.Client(base_url=url, trust_env=False) as http:
        held, whole = (ask(url, USUAL, model=name, tool_choice="required")["tokens"] for name in ("desk", tiny_model))
        assert len(whole["prompt"]) > 500 > len(held["prompt"])
        assert held.get("grammar") and not whole.get("grammar")
        assert [model["id"] for model in http.get("/v1/models").json()["data"]] == ["desk", tiny_model]
        assert http.post("/v1/models", json={"name": "desk"}).status_code == 409


def test_an_adapter_that_cannot_be_served_is_refused_at_the_start(run, cli, tmp_path):
    folder = shutil.copytree(run(steps=0).adapter, tmp_path / "copy")
    file, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config = json.loads(file.read_text())

    def refusal(model=folder):
        code, _, err = cli("serve", "--model", model, "--port", 0)
        assert code == 2
        return err

    assert "Did you mean" in refusal("run:dsek")
    for text, cause in [(json.dumps(config | {"use_dora": True}), "use_dora"), ("[]", "damaged"), ("{}", "damaged")]:
        file.write_text(text)
        assert cause in refusal()
    file.write_text(json.dumps(config | {"init_lora_weights": "pissa"}))
    assert "init_lora_weights" in refusal()
    file.write_text(json.dumps(config))
    (folder / "serving.json").write_text('{"format": 2}')
    assert "Upgrade envhub" in refusal()
    (folder / "serving.json").unlink()
    save_file({name: weight[:3, :3].clone() for name, weight in load_file(weights).items()}, weights)
    assert "does not load" in refusal()


@pytest.mark.parametrize("with_tokenizer", [False, True])
def test_an_adapter_from_peft_is_prompted_with_the_template_beside_it(tiny_model, tmp_path, with_tokenizer):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "desk")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    if with_tokenizer:
        tokenizer.save_pretrained(tmp_path / "desk")
    own = "{% for turn in messages %}# {{ turn.content }}<|im_end|>{% endfor %}"
    (tmp_path / "desk/chat_template.jinja").write_text(own)
    with in_thread(str(tmp_path / "desk"), dtype="float32") as (url, _):
        names = ("desk", tiny_model)
        served, usual = (ask(url, REQUESTS["the user alone"], model=name)["tokens"]["prompt"] for name in names)
    assert tokenizer.decode(served) == "# Where?<|im_end|>"
    assert tokenizer.decode(usual).endswith("<|im_start|>assistant\n")


def test_a_grammar_that_outgrows_its_parser_is_the_requests_fault(tiny_model):
    names = [{f"p{option}_{number}": {"type": "null"} for number in range(400)} for option in range(3)]
    schema = {"anyOf": [{"type": "object", "properties": properties} for properties in names]}
    request = as_request(REQUESTS["the user alone"], model=tiny_model, max_tokens=8)
    request["response_format"] = {"type": "json_schema", "json_schema": {"name": "wide", "schema": schema}}
    with in_thread(tiny_model, dtype="float32") as (url, _):
        response = httpx.post(f"{url}/v1/chat/completions", json=request, trust_env=False, timeout=60)
    assert response.status_code == 400
    assert "Simplify its schema" in response.text


def test_an_agent_that_follows_a_constrained_exports_advice_calls_and_then_answers(tmp_path):
    parcel_agent.train_constrained(tmp_path / "base")
    done = export("parcels", tmp_path / "out", "merged")
    model = str(done.folder)
    with in_thread(model, dtype="float32") as (url, _), httpx.Client(base_url=url, trust_env=False) as http:
        assert ask(url, USUAL, model=model)["tokens"]["grammar"]
        assert parcel_agent.follow(done.grammar, http, model) == [[{"parcel": 7}], parcel_agent.ANSWER]
        assert parcel_agent.ANSWER not in parcel_agent.follow('tool_choice="required"', http, model)
