import torch

import tiny
from envhub_trainer.config import MuonConfig
from envhub_trainer.learning.learner import Learner
from envhub_trainer.learning.muon import MOMENTUM


def test_three_steps_move_the_weights_as_torchs_own_muon_does():
    ours = tiny.network()
    weights = list(ours.parameters().values())
    start, theirs = ([weight.detach().clone() for weight in weights] for _ in range(2))
    oracle = torch.optim.Muon(theirs, lr=0.01, weight_decay=0, momentum=MOMENTUM, adjust_lr_fn="match_rms_adamw")
    learner, draws = Learner(ours, 1000), torch.Generator().manual_seed(0)
    learner.set_optimizer(MuonConfig(learning_rate=0.01, max_grad_norm=1e9))
    for _ in range(3):
        for weight, other in zip(weights, theirs, strict=True):
            other.grad = torch.randn(weight.shape, generator=draws)
            weight.grad = other.grad.clone()
        learner.optim_step()
        oracle.step()
    for first, weight, other in zip(start, weights, theirs, strict=True):
        assert (weight - other).norm() < 0.04 * (other - first).norm(), "torch's rounds to bfloat16"


def test_a_gradient_of_zero_moves_nothing():
    """At the first step, half of a LoRA's matrices have one."""
    learner = Learner(tiny.network(), 1000)
    learner.set_optimizer(MuonConfig(learning_rate=0.01))
    weight = next(iter(learner.network.parameters().values()))
    start, weight.grad = weight.detach().clone(), torch.zeros_like(weight)
    learner.optim_step()
    assert torch.equal(weight, start)
