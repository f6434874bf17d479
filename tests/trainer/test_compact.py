import json

import pytest

import envhub
import tiny
from desk import LOOK, REQUESTS, SYSTEM, TOOLS, USER, USUAL, Desk
from envhub import Message
from envhub.sdk.messages import Observation
from envhub_trainer.tokens.compact import FixedPrompt
from envhub_trainer.tokens.template import Template, _as_dict
from stored_runs import recorded

FIXED = FixedPrompt(system=SYSTEM.text, tools=TOOLS)
DATED = FixedPrompt(system="Be brief. ", system_end="Be kind.", tools=TOOLS)


def checked_prompt(run, step):
    return len(recorded(run, step, "held-out")[1][0].trajectory.calls[0].tokens.prompt)


def asking(*prompts, tools=()):
    return [Observation(messages=[Message.system(text), USER], tools=tools) for text in prompts]


@pytest.mark.parametrize(
    ("requests", "expected"),
    [
        ([USUAL] * 3, FIXED),
        ([USUAL, REQUESTS["tools in another order"], REQUESTS["the user alone"]], FIXED),
        (asking(*(f"Be brief. It is day {day}. Be kind." for day in range(4)), tools=TOOLS), DATED),
        (asking("One.", "Two.", "Three.", tools=[LOOK]), FixedPrompt(tools=[LOOK])),
        (asking("One.", "Two.", "Three."), None),
        ([REQUESTS["the user alone"]] * 3, None),
    ],
)
def test_the_fixed_part_is_what_most_requests_share(requests, expected):
    assert FixedPrompt.find(requests) == expected


def test_exactly_the_fixed_part_is_left_out_and_anything_else_brings_one_warning(caplog):
    template = Template(tiny.tokenizer("smollm2"), {}).compacted(DATED)

    def system_of(text, tools=TOOLS):
        prompt = template.render([Message.system(text), USER], tools)
        return prompt.removeprefix("<|im_start|>system\n").partition("<|im_end|>")[0]

    assert system_of("Be brief. It is day 9. Be kind.") == "It is day 9. " and not caplog.text
    assert [system_of("Be brief. Be harsh.") for _ in range(2)] == ["Be brief. Be harsh."] * 2
    assert "Finds <café>" in system_of("Be brief. Be kind.", [LOOK])
    assert [caplog.text.count(cause) for cause in ("another system prompt", "other tools")] == [1, 1]


@pytest.mark.parametrize("family", ["smollm2", "qwen2_5", "qwen3", "llama3_1", "gemma3", "gemma4"])
def test_the_exported_template_leaves_out_what_training_did(family):
    whole, plain = Template(tiny.tokenizer(family), {}), tiny.tokenizer(family)
    dated = asking("Be brief. It is day 9. Be kind.", "Be brief. Be kind.", "Be brief. ", tools=TOOLS)
    for fixed, requests in ((FIXED, REQUESTS.values()), (DATED, dated)):
        template = whole.compacted(fixed)
        plain.chat_template = template.as_jinja()
        for seen in requests:
            schemas = [tool.to_openai() for tool in seen.tools] or None
            chat = list(map(_as_dict, seen.messages))
            text = plain.apply_chat_template(chat, schemas, add_generation_prompt=True, tokenize=False)
            assert text == template.codec.unmask(template.render(seen.messages, seen.tools))


def test_a_client_may_order_a_schemas_keys_and_write_its_numbers_in_its_own_way():
    plain = tiny.tokenizer("smollm2")
    plain.chat_template = Template(plain, {}).compacted(FIXED).as_jinja()
    tools = json.loads(json.dumps([tool.to_openai() for tool in TOOLS], sort_keys=True).replace("2.0", "2"))
    text = plain.apply_chat_template([SYSTEM.to_openai(), USER.to_openai()], tools, tokenize=False)
    assert text == "<|im_start|>system\n<|im_end|>\n<|im_start|>user\nWhere?<|im_end|>\n"


def test_eval_gives_a_compact_run_and_its_export_the_prompts_of_training(quick, cli, tmp_path, tiny_model):
    quick(Desk, run="desk", steps=1, groups=1, group_size=2, eval_tasks=1, compact=True, warm_start=False)
    trained = checked_prompt("desk", 1)
    cli("export", "desk", "--out", tmp_path / "out")
    models = [tiny_model, "run:desk", tmp_path / "out"]
    results = envhub.evaluate(Desk, models, n=1, max_tokens=1, progress=False).results
    whole, *compact = (result.scores.input_tokens for result in results)
    assert compact == [trained] * 2 and whole > 10 * trained
    assert len({result.exam.fingerprint for result in results}) == 1


def test_the_first_check_has_the_prompts_that_the_starting_model_knows(quick):
    quick(Desk, run="whole", steps=0, eval_tasks=1)
    quick(Desk, run="compact", steps=0, eval_tasks=1, compact=True)
    quick(Desk, run="later", model="run:compact", steps=0, eval_tasks=1)
    assert checked_prompt("compact", 0) == checked_prompt("whole", 0) > 10 * checked_prompt("later", 0)


def test_a_compact_run_goes_on_where_the_whole_prompt_would_not_fit(quick):
    result = quick(Desk, steps=1, groups=1, group_size=2, eval_tasks=1, compact=True, warm_start=False, max_context=128)
    assert recorded(result.run, 0, "held-out")[1][0].trajectory.truncated == "context"
    assert checked_prompt(result.run, 1) < 128
    assert any("does not fit" in warning for warning in result.warnings)
    with pytest.raises(envhub.EnvhubError, match="fits in the context"):
        quick(Desk, run="later", model=f"run:{result.run}", steps=0, eval_tasks=1, max_context=8)


@pytest.mark.parametrize(("text", "cause"), [("", "damaged"), ("[]", "damaged"), ('{"format": 2}', "Upgrade envhub")])
def test_a_damaged_or_newer_record_is_refused(tmp_path, text, cause):
    (tmp_path / "compact.json").write_text(text)
    with pytest.raises(envhub.EnvhubError, match=cause):
        FixedPrompt.read(tmp_path)
