"""A store that real commands wrote, with a tiny model: `train`, `sft`, `--judge`, a failed run and an evaluation."""

import json

import pytest

import envhub
from endpoints import completion, refusal, serve
from envhub_trainer import sft, train
from toy_envs import Sums, Vowels

SMALL = {"groups": 1, "group_size": 3, "spare_groups": 0, "eval_tasks": 4, "progress": False}
GAME = SMALL | {"eval_every": 1, "max_tokens": 2, "constrain": False}


class Flat(Vowels):
    """Every rollout earns the same."""

    def respond(self, message):
        return envhub.Step(rewards={"flat": 0.5}, done=True)


def rank_by_place(path, body, headers):
    places = [attempt["id"] for attempt in json.loads(body["messages"][-1]["content"])["attempts"]]
    scores = [{"id": place, "score": place / 4, "reason": f"<b>It came in place {place}</b>"} for place in places]
    return completion(json.dumps({"scores": scores}))


def write_runs(model):
    """Write the runs `game`, `taught`, `judged`, `spread` and `broken` under ENVHUB_HOME."""
    train("tic-tac-toe", model=model, run="game", steps=2, **GAME)
    envhub.evaluate("tic-tac-toe", ["run:game", model], n=4, progress=False)
    sft("tic-tac-toe", model=model, run="taught", tasks=3, steps=2, eval_tasks=4, progress=False)
    short = SMALL | {"model": model, "steps": 1, "max_tokens": 6}
    train(Flat, run="spread", spread_weight=0.2, **short)
    with serve(rank_by_place) as url:
        train(Flat, run="judged", judge=f"ranker@{url}", **short)
    with serve(lambda *request: refusal(401, "The key has expired")) as url, pytest.raises(envhub.EnvhubError):
        train(Sums, run="broken", judge=f"ranker@{url}", **short)
