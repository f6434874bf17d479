"""benchmarks/techniques.py, and its experiment in branching."""

import runpy
from pathlib import Path

import pytest

from envhub.sdk.trajectory import Tokens
from envhub.store.database import Store
from envhub.store.runs import RunLog, list_runs
from envhub_trainer import Rollout
from stored_runs import recorded
from toy_envs import Vowels


@pytest.fixture
def techniques():
    return runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "techniques.py"))


def test_a_shared_past_is_trained_once_on_the_mean_of_its_continuations(techniques):
    past, good, bad, other, after = (Tokens((1,), (token,), (-1.0,), 0) for token in range(5))
    group = [Rollout([past, good], 1.0), Rollout([past, bad], 0.0), Rollout([other, after], 0.6)]
    data = list(techniques["branch_credit"](group))
    assert [datum.calls for datum in data] == [(past, good), (bad,), (other, after)]
    # Of two draws, one is 0.707 deviations above their mean. `past` is worth 0.5, and so is the worse first turn.
    expected = [[-0.707, 0.707], [-0.707], [0.707, 0.707]]
    assert [datum.advantages for datum in data] == [pytest.approx(row, abs=2e-3) for row in expected]


@pytest.mark.slow
def test_a_branch_repeats_its_trunks_past_and_then_draws_anew(techniques, quick, monkeypatch):
    monkeypatch.setattr("envhub_trainer.rl.rollouts.play_group", techniques["play_with_branches"])
    monkeypatch.setattr("envhub_trainer.sampling.lockstep.PATIENCE_SECONDS", 1e6)  # A wrong count would hang.
    settings = {"steps": 1, "groups": 2, "spare_groups": 0, "dtype": "mixed"}
    result = quick(Vowels, credit=techniques["branch_credit"], **settings)
    played = [[call.tokens for call in episode.trajectory.calls] for episode in recorded(result.run)[1]]
    for trunk, branch in zip(played[:3], played[3:6], strict=True):
        assert branch[0] == trunk[0] and branch[1].prompt == trunk[1].prompt and branch[1].sampled != trunk[1].sampled


@pytest.mark.slow
def test_each_arm_stops_when_its_time_is_up_and_is_compared_with_plain_grpo(techniques, tiny_model, capsys):
    small = ["--seed", "0", "--minutes", "1e-9", "-n", "4", "-o", f"model={tiny_model}", "-o", "groups=1"]
    techniques["main"](["grpo", "kl", *small])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [(row[0], row[2], "to" in row[5]) for row in rows] == [
        ("| grpo", "1", False),
        ("| expert", "1", True),
        ("| kl", "1", True),
    ]


@pytest.mark.slow
def test_more_time_extends_a_run_and_less_is_refused(techniques, tiny_model):
    def steps_after(minutes, *more):
        small = ["--seed", "0", "-n", "0", "-o", f"model={tiny_model}", "-o", "groups=1", *more]
        techniques["main"](["turn", "--minutes", str(minutes), *small])
        with Store() as store:
            return [list(RunLog(store, run.name).steps().values()) for run in list_runs(store)]

    [[first]] = steps_after(1e-9)
    assert steps_after(1e-9) == [[first]]
    [[kept, _]] = steps_after(first["cpu_seconds"] / 60 + 1e-9)
    assert kept == first
    with pytest.raises(SystemExit, match="minutes already"):
        steps_after(1e-9)
    assert sorted(map(len, steps_after(1e-9, "-o", "group_size=2"))) == [1, 2]
