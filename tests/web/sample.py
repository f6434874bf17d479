"""A small store with one of everything that the viewer shows, and markup wherever a stranger can put text."""

import json
import random
from dataclasses import dataclass

import envhub
from envhub.evaluation import results
from envhub.evaluation.records import Player
from envhub.rollout.runner import Episode, play
from envhub.rollout.summary import summarize
from envhub.sdk.messages import as_action
from envhub.sdk.recording import recorded
from envhub.sdk.trajectory import Call
from envhub.store.database import Store
from envhub.store.episodes import EpisodeRecord, add_episodes
from envhub.store.runs import RunLog
from toy_envs import Sums

MARKUP = '"><img src=x onerror=alert(1)></pre><script>alert(2)</script>'
FORMULA = "=SUM(1+1)"
SECRET = "the-private-mail"
LABEL = "synthetic mailbox"
BASE = "org/base-135m"


class Mail(Sums):
    system = f"Use the tool. {SECRET} {MARKUP} {'unbroken' * 30}"


class Judged(Mail):
    def respond(self, message):
        if not message.tool_calls:
            recorded("judge small", {"answer": message.text}, lambda: {"pass": True, "reason": f"It agrees. {MARKUP}"})
        return super().respond(message)


def solver(observation):
    last = observation.messages[-1]
    if last.role == "tool":
        return last.text
    call = envhub.ToolCall("add", {"a": int(last.text.split()[2]), "b": 3})
    return envhub.Message.assistant(tool_calls=[call], reasoning="The tool can add them.")


def guesser(observation):
    return f"It is 7. {MARKUP}"


def fumbler(observation):
    if observation.messages[-1].role == "tool":
        raise envhub.InfrastructureError(f"The endpoint hung up. {MARKUP}")
    return envhub.Message.assistant(tool_calls=[envhub.ToolCall(MARKUP, "{broken")])


def first_free(observation):
    return observation.messages[-1].text.rpartition(":")[2].split(",")[0]


def episode(player, task):
    def policy(turn):
        return Call(turn.observation, as_action(player(turn.observation), len(turn.observation.messages)), seconds=0.3)

    return play(Judged, policy, Episode(f"q{task}", task, task))


@dataclass(frozen=True)
class Sample:
    """The ids of its results."""

    expert: str
    base: str
    trained: str
    marked: str
    broken: str


def fill() -> Sample:
    """Into the store under ENVHUB_HOME."""
    game = envhub.evaluate(
        "tic-tac-toe", ["expert", "random", first_free], n=30, rollouts=2, timed=5, progress=False
    ).results
    mail = envhub.evaluate(Mail, [solver, guesser, fumbler], n=6, timed=5, progress=False).results
    tuned = {"name": "run:first@4", "base": BASE, "trained_on": "tic-tac-toe"}
    with Store() as store:
        base = _recast(store, game[2], 0.4, 1.2, name=BASE)
        trained = _recast(store, game[0], 0.5, 1.4, keep=True, **tuned)
        _recast(store, mail[0], 0.4, 0.9, labels=(LABEL,), keep=True, name=BASE)
        _recast(store, mail[0], 40, 6.0, labels=(LABEL,), keep=True, name=FORMULA)
        marked = _recast(store, mail[0], 2, 2.0, labels=(LABEL,), name=MARKUP)
        _recast(store, mail[1], 0.5, 0.8, labels=(LABEL,), **tuned)
        broken = _recast(store, mail[2], None, None, labels=(LABEL,), name="flaky")
        add_run(store, "first", steps=4, labels=[LABEL, MARKUP], learning_rate=1e-4).end("finished")
        add_run(store, "second", steps=2, learning_rate=3e-4).end("interrupted")
        add_supervised_run(store, "warm-up").end("finished")
    return Sample(game[0].id, base, trained, marked, broken)


def _recast(store, result, cost, latency, labels=(), keep=False, **player):
    """Store a result's episodes as those of another model, in its place unless it is to `keep` it."""
    timed = {"cost_per_1000": cost, "latency_p50": latency, "latency_p95": latency}
    changes = {
        "id": random.Random(json.dumps([result.id, player])).randbytes(6).hex(),
        "player": Player(kind="local", **player),
        "exam": result.exam.model_copy(update={"labels": labels}),
        "scores": result.scores.model_copy(update=timed),
    }
    results.add_imported(store, result.model_copy(update=changes), list(results.episodes_of(store, result.id)))
    if not keep:
        results.delete_result(store, result.id)
    return changes["id"]


def add_run(store, name, steps, **config):
    log = _checked_run(store, name, steps, config)
    for step in range(1, steps + 1):
        add_step(log, step)
    return log


def add_supervised_run(store, name, **config):
    log = _checked_run(store, name, 40, {"method": "sft", **config})
    with store.transaction() as connection:
        lessons = [EpisodeRecord(episode(teacher, 20), 0, rollout) for rollout, teacher in enumerate((solver, guesser))]
        add_episodes(connection, name, "train", 0, lessons)
    for step in range(1, 41):
        metrics = {"loss": 0.2 + 2 / step, "tokens_per_second": 900 + step % 3 * 50}
        log.add_step(step, metrics, [])
    return log


def _checked_run(store, name, steps, config):
    """Of its three held-out tasks, it learns q1 and q2, and forgets q0."""
    log = RunLog(store, name)
    log.begin("Mail", None, BASE, {"steps": steps, **config}, 0)
    for step, players in ((0, [solver, guesser, guesser]), (steps, [guesser, solver, solver])):
        played = [episode(player, task) for task, player in enumerate(players)]
        log.add_held_out(step, summarize(played), played)
    return log


def add_step(log, step):
    """One group: a right answer, two wrong ones and a failure."""
    rollouts = [(solver, 0.667), (guesser, -0.333), (guesser, -0.333), (fumbler, None)]
    played = [EpisodeRecord(episode(one, 10 + step), 0, index, gain) for index, (one, gain) in enumerate(rollouts)]
    metrics = {"reward": step / 10 + len(log.name) / 50, "entropy": 1 / step, "logprob_gap": 2e-5 * step, "loss": -0.1}
    metrics |= {"sampled_tokens": 600, "sampling_seconds": 2 + step % 2, "groups": 4, "trained_groups": 3}
    log.add_step(step, metrics, played)
