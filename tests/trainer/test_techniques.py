"""benchmarks/techniques.py."""

import runpy
from pathlib import Path

import pytest

from envhub.store.database import Store
from envhub.store.runs import RunLog, list_runs


@pytest.fixture
def techniques():
    return runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "techniques.py"))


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
