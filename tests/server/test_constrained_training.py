"""`train --server` with `constrain`."""

import envhub
from envhub_trainer import train
from stored_runs import recorded


class Door(envhub.Env):
    def start(self, task):
        return envhub.Observation(messages=[envhub.Message.user("Which door?")], choices=["red", "green", "blue"])

    def respond(self, message):
        return envhub.Step(rewards={"length": len(message.text) / 5}, done=True)


def test_the_server_samples_and_learns_within_the_grammar(ann, monkeypatch):
    monkeypatch.setenv("ENVHUB_API_KEY", ann.key)
    small = {"steps": 1, "groups": 1, "group_size": 8, "max_tokens": 8, "eval_tasks": 1, "progress": False}
    step = recorded(train(Door, server=ann.url, constrain=True, **small).run)[0][1]
    assert 0.6 < step["reward"] < 1 and step["grad_norm"] > 0 and step["mean_logprob_gap"] < 0.05
