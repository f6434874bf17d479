"""Each fault that a long run can meet. kill -9 is in tests/slow."""

import itertools
import json
import os
import signal
import threading
import time

import pytest
import torch

import envhub
import tiny
from envhub.errors import Terminated
from envhub.sdk.trajectory import Tokens
from envhub.store.database import Store
from envhub.store.runs import checkpoints_in, find_checkpoint, find_run, run_folder
from envhub_trainer.backends import checkpoints
from envhub_trainer.config import LossConfig
from envhub_trainer.learning.datum import Datum
from envhub_trainer.learning.learner import Learner
from envhub_trainer.model.network import Network
from stored_runs import recorded, weights
from toy_envs import Vowels


def status(run):
    with Store() as store:
        return find_run(store, run).status


def kept(run):
    return list(checkpoints_in(run_folder(run)))


@pytest.fixture
def memory_for(monkeypatch):
    """Past so many tokens in a pass, the allocator really fails."""
    hidden = Network.hidden

    def limit(tokens, sampling=False):
        def limited(self, layout):
            if (layout.cache is not None) == sampling and layout.ids.shape[1] > tokens:
                torch.empty(1 << 56, dtype=torch.uint8)
            return hidden(self, layout)

        monkeypatch.setattr(Network, "hidden", limited)

    return limit


def example(first, length, advantage):
    return Datum.of([Tokens((first, *[7] * (length - 2)), (8, 9), (-5.0, -5.0), 0)], advantage)


def gradient(learner, examples):
    metrics = learner.forward_backward(examples, LossConfig(loss="cispo"))
    return metrics, [one.grad.clone() for one in learner.network.parameters().values() if one.grad is not None]


def test_out_of_memory_shrinks_the_budget_and_gives_the_same_gradient(memory_for):
    examples = [example(first, 20, first - 2.5) for first in range(6)]
    expected = gradient(Learner(tiny.network(), 1000), examples)[1]
    memory_for(45)
    metrics, got = gradient(learner := Learner(tiny.network(), 1000), examples)
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=0)
    assert learner.token_budget <= 45 and "too_long" not in metrics


def test_running_out_of_memory_keeps_the_gradient_of_earlier_calls(memory_for):
    memory_for(30)
    gradient(learner := Learner(tiny.network(), 50), [example(9, 20, 1.0)])
    metrics, got = gradient(learner, [example(1, 10, 1.0), example(2, 45, -1.0), example(3, 20, 1.0)])
    gradient(learner := Learner(tiny.network(), 20), [example(9, 20, 1.0)])
    expected = gradient(learner, [example(1, 10, 1.0), example(3, 20, 1.0)])[1]
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=0)
    assert metrics["too_long"] == 1


def test_a_sequence_that_can_never_fit_is_dropped_and_counted(memory_for):
    short = [example(1, 20, 1.0), example(2, 20, -1.0)]
    expected = gradient(Learner(tiny.network(), 1000), short)[1]
    memory_for(45)
    metrics, got = gradient(Learner(tiny.network(), 1000), [example(3, 60, 1.0), *short, example(4, 90, 1.0)])
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=0)
    assert metrics["too_long"] == 2


def test_a_run_in_which_nothing_fits_stops_and_says_so(quick, memory_for):
    memory_for(30)
    with pytest.raises(envhub.EnvhubError, match="No episode fitted in memory"):
        quick(steps=9, patience=2, run="long")
    assert [step["too_long"] for step in recorded("long")[0].values()] == [12, 12]


def test_a_sampler_that_runs_out_of_memory_draws_the_same_replies_in_smaller_batches(quick, memory_for):
    class Distinct(Vowels):
        def start(self, task):
            return f"{self.np_random.integers(1000)} " * 20

    expected = quick(Distinct, steps=1)
    memory_for(250, sampling=True)
    assert torch.equal(weights(quick(Distinct, steps=1)), weights(expected))
    memory_for(30, sampling=True)
    with pytest.raises(envhub.EnvhubError, match="do not fit in memory"):
        quick(Distinct)


def poisoned(steps, run):
    def loss(batch):
        poison = len(recorded(run)[0]) + 1 in steps
        terms = -batch.logprobs * batch.advantages
        return (terms * 0).sqrt() if poison and run == "gradient" else terms * (torch.nan if poison else 1)

    return loss


@pytest.mark.parametrize("run", ["loss", "gradient"])
def test_a_step_that_is_not_finite_is_skipped_and_three_in_a_row_stop_the_run(quick, run):
    with pytest.raises(envhub.EnvhubError, match="not finite in 3 steps in a row"):
        quick(run=run, loss=poisoned({2, 4, 5, 6}, run), steps=9, keep_checkpoints=9)
    assert [step.get("not_finite", 0) for step in recorded(run)[0].values()] == [0, 1, 0, 1, 1, 1]
    saved = [(one / "adapter_model.safetensors").read_bytes() for one in checkpoints_in(run_folder(run)).values()]
    assert [one != other for one, other in itertools.pairwise(saved)] == [True, False, True, False, False, False]


@pytest.mark.parametrize("where", ["start", "respond", "close", "score_group"])
def test_an_environment_that_hangs_times_out_and_costs_only_its_episode(quick, where):
    once, release = iter([True]), threading.Event()

    def hanging(self, *arguments):
        if getattr(self, "task", None) and self.task.split == "train" and next(once, False):
            release.wait()
        return getattr(Vowels, where)(self, *arguments)

    try:
        steps, played = recorded(quick(type("Hanging", (Vowels,), {where: hanging}), env_timeout=0.5).run)
    finally:
        release.set()
    assert [step["errors"] for step in steps.values()] == [6 if where == "score_group" else 1, 0]
    assert "no answer in 0.5 s" in next(one.trajectory.error for one in played if one.trajectory.error)


def test_an_endless_loop_is_ended_and_its_environment_closed(quick):
    once, closed = iter([True]), threading.Event()

    class Looping(Vowels):
        looping = False

        def respond(self, message):
            self.looping = self.task.split == "train" and next(once, False)
            while self.looping:
                time.sleep(0.01)
            return super().respond(message)

        def close(self):
            if self.looping:
                closed.set()

    assert recorded(quick(Looping, env_timeout=0.5, steps=1, concurrency=1).run)[0][1]["errors"] == 1
    assert closed.wait(30)


def test_a_blocking_call_in_an_async_hook_does_not_hang_later_ones(quick):
    once, release = iter([True]), threading.Event()

    class Blocking(Vowels):
        async def respond(self, message):
            if self.task.split == "train" and next(once, False):
                release.wait()
            return super().respond(message)

    try:
        steps = recorded(quick(Blocking, env_timeout=1).run)[0]
    finally:
        release.set()
    assert steps[1]["errors"] and steps[1]["trained_groups"] == 2 and not steps[2]["errors"]


def test_a_high_error_rate_stops_the_run_with_the_cause(quick):
    count = itertools.count()

    class Failing(Vowels):
        def respond(self, message):
            if self.turns == 1 and next(count) % 4:
                raise OSError("the database is down")
            return super().respond(message)

    with pytest.raises(envhub.EnvhubError, match=r"over max_error_rate = 0.5.*database is down"):
        quick(Failing, steps=20, run="failing")
    assert (kept("failing")[-1], status("failing")) == (5, "failed")


def test_a_long_stretch_with_no_signal_stops_the_run(quick):
    class Flat(Vowels):
        def respond(self, message):
            return envhub.Step(done=True)

    with pytest.raises(envhub.EnvhubError, match=r"Nothing has been learned in 4 steps.*No signal"):
        quick(Flat, steps=20, patience=4, run="flat")
    assert quick(Flat, resume=True, steps=6).steps == 6


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")  # noqa: PTH110
@pytest.mark.parametrize("file", ["optimizer.pt", "position.partial"])
def test_a_full_disk_stops_the_run_with_its_last_checkpoint_whole(quick, monkeypatch, file):
    emptied = checkpoints._emptied

    def full(folder):
        emptied(folder)
        if kept("full") == [0, 1]:
            (folder / file).symlink_to("/dev/full")
        return folder

    with monkeypatch.context() as patched, pytest.raises(envhub.EnvhubError, match="No space left") as caught:
        patched.setattr(checkpoints, "_emptied", full)
        quick(steps=3, run="full")
    assert "Step 1 is saved" in caught.value.__notes__[0]
    assert torch.equal(weights(quick(run="full", resume=True, steps=3)), weights(quick(steps=3)))


def test_a_full_store_stops_the_run_with_its_cause(quick, monkeypatch):
    opened = Store.__init__

    def small(self, *arguments):
        opened(self, *arguments)
        self.query("PRAGMA max_page_count = 60")

    with monkeypatch.context() as patched, pytest.raises(envhub.EnvhubError, match="disk is full"):
        patched.setattr(Store, "__init__", small)
        quick(steps=50, run="full")
    step = kept("full")[-1] + 1
    assert list(recorded(quick(run="full", resume=True, steps=step).run)[0]) == list(range(1, step + 1))


def test_sigterm_in_the_learner_saves_that_step_first(quick):
    def loss(batch):
        if len(recorded("term")[0]) == 1 and next(once, False):
            os.kill(os.getpid(), signal.SIGTERM)
        return -batch.logprobs * batch.advantages

    once = iter([True])
    with pytest.raises(Terminated) as caught:
        quick(steps=9, run="term", loss=loss)
    assert "Step 2 is saved" in caught.value.__notes__[0] and (kept("term"), status("term")) == ([1, 2], "interrupted")
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize(("split", "steps"), [("val", [2, 4, 5]), ("test", [4, 5])])
def test_the_best_checkpoint_by_val_is_kept_and_test_never_picks_one(quick, split, steps):
    class Peaked(Vowels):
        def respond(self, message):
            if self.task.split == "train":
                return super().respond(message)
            return envhub.Step(rewards={"peak": len(recorded("peaked")[0]) == 2}, done=True)

    result = quick(Peaked, run="peaked", steps=5, eval_every=1, split=split)
    assert (kept("peaked"), result.best_step) == (steps, 2 if split == "val" else None)
    with Store() as store:
        if split == "val":
            assert find_checkpoint(store, "run:peaked@best")[1] == 2
        else:
            with pytest.raises(envhub.InputError, match="no checkpoint 'best'"):
                find_checkpoint(store, "run:peaked@best")


@pytest.mark.gpu
def test_a_loss_that_draws_numbers_resumes_with_the_same_ones(quick):
    draws = []

    def noisy(batch):
        draws.append(torch.rand((), device=batch.logprobs.device))
        return -batch.logprobs * (batch.advantages + draws[-1])

    torch.manual_seed(0)
    quick(steps=2, loss=noisy)
    unbroken, draws[:] = list(draws), []
    torch.manual_seed(0)
    quick(steps=1, loss=noisy, run="broken")
    torch.manual_seed(1)
    quick(steps=2, loss=noisy, run="broken", resume=True)
    assert draws == unbroken and len(set(map(float, draws))) > 1


def test_resuming_with_another_model_or_environment_version_names_the_difference(quick, cli, tiny_model, tmp_path):
    cli("new", tmp_path / "shop", "--kind", "game")
    quick(str(tmp_path / "shop"), steps=0, run="first")
    with pytest.raises(envhub.InputError, match="cannot resume with 'other/model'"):
        quick(str(tmp_path / "shop"), run="first", resume=True, model="other/model")
    with Store() as store, store.transaction() as connection:
        connection.execute("UPDATE runs SET env_version = '0.0.9'")
    with pytest.raises(envhub.InputError, match=r"'0.0.9'\], and cannot resume with \['shop', '0.1.0'\]"):
        quick(str(tmp_path / "shop"), run="first", resume=True)
    assert json.loads(cli("runs", "--json")[1])["runs"][0]["status"] == "finished"
