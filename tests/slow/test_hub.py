"""The whole road, by the real commands, outside the checkout. Building and the conflicting package need an index."""

import json
import os
import subprocess
import sys
from importlib.metadata import distributions, version

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, tiny_model):
    def envhub(line, home="author"):
        command = [sys.executable, "-m", "envhub", *(word.replace("MODEL", tiny_model) for word in line.split())]
        variables = os.environ | {"ENVHUB_HOME": str(tmp_path / home)}
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout) if "--json" in line else done.stdout

    return envhub


def evaluate_and_train(run, name):
    [result] = run(f"eval {name} --model expert -n 4 --json", "user")["results"]
    assert (result["reward"], result["errors"]) == (1, 0)
    small = "--groups 2 --group-size 2 --max-tokens 4 -n 2"
    trained = run(f"train {name} --model MODEL --steps 1 {small} --json", "user")
    assert trained["steps"] == 1 and (trained["after"]["episodes"], trained["after"]["errors"]) == (2, 0)


def test_from_new_to_a_training_step_under_a_second_home(run, tmp_path):
    subprocess.run(["git", "init", "--quiet", "--bare", tmp_path / "hub.git"], check=True)
    registry = f"git+{(tmp_path / 'hub.git').as_uri()}"
    run("new shop")
    assert run("check ./shop --json")["passed"]
    published = run(f"publish ./shop --registry {registry} --json")
    (tmp_path / "shop").rename(tmp_path / "elsewhere")
    run(f"registry add acme {registry}", "user")
    [installed] = run("install shop --yes --json", "user")["environments"]
    assert installed["sha256"] == published["sha256"] and not installed["isolated"]
    evaluate_and_train(run, "shop")


def test_an_environment_that_pins_another_numpy_evaluates_and_trains(run, tmp_path):
    def host():
        return sorted((package.name, package.version) for package in distributions())

    before = host()
    run("new pinned --kind dataset")
    file = tmp_path / "pinned/pyproject.toml"
    file.write_text(file.read_text().replace('["envhub-rl', f'["numpy<{version("numpy")}", "envhub-rl'))
    [installed] = run("install ./pinned --yes --json", "user")["environments"]
    assert installed["isolated"] and installed["packages"]["numpy"] != version("numpy")
    evaluate_and_train(run, "pinned")
    assert host() == before
