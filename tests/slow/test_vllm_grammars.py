"""Grammars on a real vLLM."""

import json

import jsonschema
import pytest

import envhub
from envhub.store.database import Store
from envhub.store.episodes import read_episodes
from envhub_trainer import train
from stored_runs import recorded

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ("north by west", "north by east", "né")
PROPERTIES = {"heading": {"enum": list(WORDS)}, "knots": {"type": "integer", "minimum": 1, "maximum": 30}}
COURSE = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)}
FORMS = (
    {"choices": WORDS},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "course", "schema": COURSE}}},
    {
        "tools": [{"name": "steer", "description": "Set the course.", "parameters": COURSE}],
        "tool_choice": {"type": "function", "function": {"name": "steer"}},
    },
)


class Helm(envhub.Env):
    """One turn for each source of a grammar."""

    forms = FORMS

    def start(self, task):
        return envhub.Observation(messages=[envhub.Message.user("Pick a course.")], **self.forms[self.turns])

    def respond(self, message):
        if self.turns == len(self.forms):
            return envhub.Step(metrics={"listed": message.text in WORDS}, done=True)
        return envhub.Step(observation=self.start(None))


def test_every_sample_parses_and_the_learner_agrees(vllm_url):
    def credit(group):
        return [rollout.datum(index - 0.5) for index, rollout in enumerate(group)]

    small = {"steps": 1, "groups": 1, "spare_groups": 0, "group_size": 3, "max_tokens": 128, "eval_tasks": 1}
    result = train(
        Helm,
        vllm_url=vllm_url,
        constrain=True,
        temperature=1.3,
        credit=credit,
        dtype="float32",
        progress=False,
        **small,
    )
    with Store() as store:
        episodes = [record.trajectory for record in read_episodes(store, result.run, "train", 1)]
    assert len(episodes) == 3 and recorded(result.run)[0][1]["grad_norm"] > 0 and result.logprob_gap < 1e-3
    for episode in episodes:
        word, answer, call = (call.reply for call in episode.calls)
        assert word.text in WORDS and [own.name for own in call.tool_calls] == ["steer"]
        for text in (answer.text, call.tool_calls[0].arguments):
            jsonschema.validate(json.loads(text), COURSE)

    class AtEndpoint(Helm):
        forms = FORMS[:1]

    [scored] = envhub.evaluate(AtEndpoint, f"{MODEL}@{vllm_url}/v1", n=1, constrain=True, progress=False).results
    assert scored.scores.metrics["listed"] == 1
