"""One environment, which pins another version of one of the SDK's own dependencies, is installed once."""

import json
import os
import subprocess
import sys
from importlib.metadata import distribution

import gymnasium
import numpy as np
import pytest
from packaging.requirements import Requirement
from pydantic import SecretStr

import envhub
from endpoints import completion, serve
from envhub.authoring.check import check
from envhub.evaluation.fingerprint import describe_exam
from envhub.hub.installing.install import install
from envhub.hub.loading import environment, load
from envhub.hub.runtime import venvs
from envhub.hub.runtime.provision import existing
from envhub.rollout.policy import ScriptedPolicy
from envhub.rollout.pool import run_episodes
from envhub.rollout.runner import Episode
from envhub.sdk.env import cut
from hub.packages import offline, project, wheel

SOURCE = '''
import os
import threading
from importlib.metadata import version

import typer
from pydantic import SecretStr

import envhub

print("noise on stdout")
app, meeting = typer.Typer(), threading.Barrier(8)


@app.command()
def show(code: int):
    print("prices", version("genai-prices"), envhub.make("sums").max_turns)
    raise typer.Exit(code)


class Game(envhub.Env):
    class Config(envhub.Config):
        turns: int = 3
        """How many tries."""
        key: SecretStr | None = None
        judge: envhub.Judge | None = None

    min_reward, commands, recommended = -1.0, "hubtest_sums:app", {"steps": 7}
    baselines = {"one-more": lambda env, rng: str(int(env.task.prompt.split()[0]) + 1)}

    def __init__(self, **settings):
        super().__init__(**settings)
        self.max_turns, self.pid, self.prices = self.config.turns, os.getpid(), version("genai-prices")
        self.key = self.config.key and self.config.key.get_secret_value()

    def tasks(self):
        return [{"prompt": f"{n} + 1?", "answer": str(n + 1), "id": f"sum-{n}", "odd": (n, app)} for n in range(60)]

    def start(self, task):
        return f"{task.prompt} ({self.np_random.integers(1000)})"

    async def respond(self, message):
        judge, text = self.config.judge, message.text
        right = judge.matches(text, self.task.answer) if judge else text == self.task.answer
        return envhub.Step("Right." if right else "No.", rewards={"right": right}, metrics={"seen": 1}, done=right)

    def step(self, action):
        faults = {"crash": lambda: os._exit(9), "hang": threading.Event().wait, "meet": lambda: meeting.wait(60)}
        faults["raise"] = lambda: {}["absent"]
        faults.get(getattr(action, "text", action), list)()
        return super().step(action)

    def expert(self, rng):
        return self.task.answer

    def random(self, rng):
        return str(rng.integers(1000))

    def cut_short(self, reason):
        return envhub.Step(rewards={reason: -0.5})

    def score_group(self, trajectories):
        return [len(one.calls) + len(one.messages) / 10 for one in trajectories]

    def data_version(self):
        return "second edition"

    def labels(self):
        return ["toy"]
'''


def host_prices():
    package = distribution("genai-prices")
    return {file: file.read_binary() for file in package.files if file.suffix != ".pyc"}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder, before = tmp_path_factory.mktemp("isolated"), host_prices()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENVHUB_HOME", str(folder / "home"))
        wheel(offline(patch, folder), "genai_prices", "99", "")
        package = project(folder / "sums", "sums", SOURCE, requires=["envhub-rl", "genai-prices==99"])
        install([str(package)], consent=print, registry=None, isolated=False)
    assert host_prices() == before
    return folder / "home"


@pytest.fixture(autouse=True)
def home(installed, monkeypatch):
    monkeypatch.setenv("ENVHUB_HOME", str(installed))
    return installed


@pytest.fixture
def plain(tmp_path):
    """The same package without its pin, which therefore loads in this process."""
    return project(tmp_path / "plain", "sums", SOURCE)


def test_it_runs_in_another_process_on_its_own_packages_and_the_running_sdk(home):
    with envhub.make("sums", key=SecretStr("open sesame")) as env:
        assert isinstance(env, envhub.Env) and env.pid != os.getpid()
        assert (env.prices, env.key) == ("99", "open sesame") and "open sesame" not in repr(env.config)
    assert distribution("genai-prices").version != "99" and "hubtest_sums" not in sys.modules
    assert not [path for name in ("envhub*-info", "torch") for path in home.glob(f"packages/*/lib/*/*/{name}")]


def test_it_plays_and_scores_as_it_does_unisolated(plain):
    def facts(source):
        env = environment(source, {"turns": 2})
        episodes = [Episode(env.tasks.at("val", number).id, number, number) for number in range(3)]
        played = [one for name in env.players for one in run_episodes(env.make, ScriptedPolicy(name), episodes)]
        for call in (call for one in played for call in one.calls):
            call.seconds = 0
        with gymnasium.wrappers.TransformReward(env.make(), lambda reward: 10 * reward) as wrapped:
            inner, rng = wrapped.unwrapped, np.random.default_rng(1)
            steps = [wrapped.reset(seed=4, options={"split": "test"}), wrapped.step("no"), cut(wrapped, "context")]
            direct = [inner.score_group(played), inner.cut_short("turns").rewards, inner.task.answer, inner.turns]
            inner.random(rng)
        return played, steps, direct, rng.random(), env.recommended, describe_exam(env, "test", 4, 0)

    found = facts("sums")
    assert found == facts(plain)
    assert [one.reward for one in found[0]] == [1, 1, 1, -0.5, -0.5, -0.5, 1, 1, 1] and found[1][2][1] == -5


def test_a_wrapper_is_part_of_its_fingerprint(plain):
    def source_hash(name, limit):
        env = environment(lambda: gymnasium.wrappers.TimeLimit(envhub.make(name), limit), {})
        return describe_exam(env, "test", 1, 0).source

    assert source_hash(plain, 2) == source_hash("sums", 2) != source_hash("sums", 3)


def test_its_settings_and_their_errors_read_as_usual(cli, plain):
    here, there = (json.loads(cli("info", name, "--json")[1]) for name in (plain, "sums"))
    assert there == here | {"isolated": True, "origin": "installed", "summary": "About sums"}
    code, _, err = cli("eval", "sums", "-m", "expert", "--set", "turn=1")
    assert code == 2 and "sums: unknown setting 'turn'. Did you mean 'turns'?" in err
    with pytest.raises(envhub.InputError, match="travel as JSON"):
        envhub.make("sums", turns=object())


def test_its_judges_verdicts_are_recorded_and_replay_with_no_judge(cli):
    with serve(lambda *request: completion('{"pass": true, "reason": "Close enough."}')) as url:
        judge = envhub.Judge(model="lenient", base_url=url, retries=0)
        [result] = envhub.evaluate("sums", "random", n=3, env={"judge": judge}).results
    assert (result.reward, result.exam.judges, result.exam.replay) == (1, (judge.identity,), "recorded")
    code, out, _ = cli("verify", result.id)
    assert code == 0 and "from its recorded verdicts" in out


@pytest.mark.slow
def test_it_passes_the_check_with_a_stand_in_for_its_judge():
    report = check("sums", {"judge": {"model": "absent", "base_url": "http://judge.example"}}, tasks=4)
    assert report.passed and "The judge was not tried" in report.findings[-2].problem


def test_its_own_commands_run_in_its_venv():
    done = subprocess.run([sys.executable, "-m", "envhub", "sums", "3"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "prices 99 3\n")


def test_many_episodes_share_a_worker_at_once():
    [result] = envhub.evaluate("sums", lambda _: "meet", n=1, rollouts=8, concurrency=8, env={"turns": 1}).results
    assert (result.scores.episodes, result.scores.errors) == (8, 0)


def test_an_exception_keeps_its_name_and_spares_the_worker():
    with envhub.make("sums") as env:
        worker = env.pid
        env.reset()
        with pytest.raises(LookupError, match=r"^'absent'$") as raised:
            env.step("raise")
        assert type(raised.value).__name__ == "KeyError" and "hubtest_sums.py" in str(raised.value.__cause__)
        assert env.pid == worker


@pytest.mark.slow
def test_a_crash_or_a_hang_is_an_error_and_the_worker_is_replaced(monkeypatch):
    monkeypatch.setenv("ENVHUB_WORKER_TIMEOUT", "2")
    with envhub.make("sums") as env:
        env.reset()
        with pytest.raises(envhub.InfrastructureError, match=r"died \(exit code 9\)"):
            env.step("crash")
        env.reset()
        with envhub.make("sums") as bystander:
            bystander.reset()
            hung = bystander.pid
            with pytest.raises(envhub.InfrastructureError, match="took over 2 s to step"):
                env.step("hang")
            assert bystander.step(bystander.task.answer)[1] == 1
        env.reset()
        assert env.step(env.task.answer)[1] == 1 and env.pid != hung
    with pytest.raises(ProcessLookupError):
        os.kill(hung, 0)


def test_its_venv_is_not_used_once_envhub_needs_a_package_that_it_lacks(monkeypatch):
    manifest, before = load("sums")[0], venvs._sdk_requirements()
    assert existing(manifest).isolated
    monkeypatch.setattr(venvs, "_sdk_requirements", lambda: [*before, Requirement("pytest")])
    assert existing(manifest) is None
