"""Run under torchrun: compares a team's updates with one process's, and then trains."""

import sys

import torch

import tiny
from envhub.sdk.trajectory import Tokens
from envhub_trainer import train
from envhub_trainer.learning.learner import Example, Learner, Objective
from envhub_trainer.learning.losses import LOSSES
from envhub_trainer.learning.team import joined
from toys import Vowels


def examples(count):
    """Of unequal lengths, so that the shards are uneven in chunks, tokens and sampled tokens."""
    calls = (Tokens((n, *range(5 + 9 * n)), tuple(range(1 + n)), (-5.5,) * (1 + n), 0) for n in range(count))
    return [Example([call], (-1.0) ** n * (1 + n)) for n, call in enumerate(calls)]


def updated(learner, loss, count):
    goal = Objective(LOSSES[loss], 0.9, 9, kl_weight=0.1, entropy_weight=0.01, natural_step=1e-4 if count == 6 else 0)
    metrics = learner.backward(goal, examples(count), 0)
    lora = list(learner.network.parameters().values())
    gradient = [one.grad.clone() for one in lora[-6 if goal.natural_step else 0 :]]
    learner.step(1e-3, 1.0)
    return metrics["loss"], gradient, [one.detach().clone() for one in lora]


class Everyone:
    """Every process runs this script, so none needs orders."""

    def __init__(self, team):
        self.team = team

    def __getattr__(self, name):
        return (lambda *_: None) if name == "order" else getattr(self.team, name)


with joined() as team:
    for sharded in (False, True):
        for loss, count in [("dapo", 1), ("grpo", 4), ("gspo", 5), ("cispo", 3), ("dapo", 6)]:
            network = tiny.network()
            if count == 3:
                network.checkpoint_activations()
            if sharded:
                network.shard(torch.device("cpu"), team.size)
                assert network.base.model.layers[0].mlp.up_proj.base_layer.weight.to_local().shape == (24, 32)
            ours = updated(Learner(network, 40, team=Everyone(team)), loss, count)
            torch.testing.assert_close(ours, updated(Learner(tiny.network(), 1000), loss, count), atol=1e-4, rtol=1e-4)
    small = {"steps": 3, "groups": 3, "group_size": 4, "max_tokens": 6, "eval_tasks": 2, "learning_rate": 1e-3}
    own = {"loss": lambda batch: -batch.logprobs * batch.advantages}
    for run, more in [("ddp", {}), ("custom", own), ("fsdp", {"fsdp": True, "vllm_url": sys.argv[2]})]:
        assert train(Vowels, model=sys.argv[1], run=run, **small, **more).steps == 3
