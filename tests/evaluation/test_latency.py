import csv
import io
import itertools
import json
import threading
from dataclasses import replace

import pytest

import envhub
from endpoints import completion, refusal, serve
from envhub.evaluation.references import as_result_file
from envhub.evaluation.scoring import EpisodeStats, score
from envhub.evaluation.tables import rate
from envhub.store.database import Store
from toy_envs import Vowels


def evaluate(env, model, /, **settings):
    return envhub.evaluate(env, model, progress=False, **settings).results[0]


def test_the_first_rollouts_of_the_first_tasks_play_alone_and_the_rest_together():
    alive, company, gate = set(), [], threading.Barrier(3, timeout=30)

    class Counted(Vowels):
        def respond(self, message):
            alive.add(self)
            if len(company) >= 2:
                gate.wait()
            company.append((self.task.id, len(alive)))
            alive.remove(self)
            return envhub.Step(done=True)

    result = evaluate(Counted, str, n=4, rollouts=2, timed=2, concurrency=3)
    assert company[:2] == [("test-0", 1), ("test-1", 1)] and max(count for _, count in company) == 3
    assert (result.timed, result.scores.errors, result.scores.concurrency) == (2, 0, 3)


def test_only_the_episodes_that_played_alone_give_the_latency():
    result = evaluate("tic-tac-toe", "random", n=5, rollouts=2, timed=3)
    with Store() as store:
        played = map(EpisodeStats.of, as_result_file(store, result).episodes)
    seconds = [1, 90, 7, 90, 2, 90, 90, 90, 90, 90]
    timed = [replace(episode, seconds=time) for episode, time in zip(played, seconds, strict=True)]
    assert score(result, timed)[0].latency_p50 == 2
    assert score(result.model_copy(update={"timed": 0}), timed)[0].latency_p50 == 90


def test_the_throughput_leaves_out_the_timed_episodes(monkeypatch):
    clock = type("Clock", (), {"time": lambda: 0.0, "perf_counter": itertools.count(step=4).__next__})
    monkeypatch.setattr("envhub.evaluation.evaluate.time", clock)
    scores = evaluate("tic-tac-toe", "random", n=15).scores
    assert (scores.throughput, scores.concurrency) == (10 / 4, 10)
    assert evaluate("tic-tac-toe", "random", n=5).scores.throughput is None


def test_a_result_of_format_2_verifies_and_its_queueing_is_shown_as_no_latency(cli, tmp_path):
    made = evaluate("tic-tac-toe", "random", n=8, timed=0)
    cli("results", "export", made.id, file := tmp_path / "old.json")
    cli("results", "delete", made.id, "--yes")
    document = json.loads(file.read_text()) | {"format": 2}
    del document["timed"], document["scores"]["throughput"], document["scores"]["concurrency"]
    for episode in document["episodes"]:
        for observation in (episode["final"], *(call["observation"] for call in episode["calls"])):
            observation.pop("choices", None)
    file.write_text(json.dumps(document))
    [old] = json.loads(cli("results", "import", file, "--json")[1])["results"]
    assert cli("verify", made.id)[0] == 0
    assert (old["latency"], old["timed"], old["latency_p50"]) == (None, 0, made.scores.latency_p50)
    assert "| - | - | - | - | exact |" in cli("leaderboard", "--format", "markdown")[1]
    assert next(csv.DictReader(io.StringIO(cli("leaderboard", "--format", "csv")[1])))["latency_p50"] == ""


def test_other_choices_than_the_environment_gives_fail_verify(cli, tmp_path):
    cli("results", "export", evaluate("tic-tac-toe", "random", n=1).id, file := tmp_path / "result.json")
    document = json.loads(file.read_text())
    document["episodes"][0]["calls"][0]["observation"]["choices"] = ["5"]
    file.write_text(json.dumps(document))
    assert "shows the model something else" in cli("verify", file)[2]


def test_tokens_a_request_are_shown_and_a_resumed_result_keeps_its_throughput(cli):
    def answer(path, body, headers):
        return refusal(500, "down") if body["model"] == "b" else completion("1", usage=(70, 3))

    with serve(answer) as url:
        command = ("eval", "tic-tac-toe", "-m", "a", "-m", "b", "--base-url", url, "-n", 7, "--retries", 0)
        first, again = (json.loads(cli(*command, "--json")[1])["results"][0] for _ in range(2))
    assert (first["request_input_tokens"], first["request_output_tokens"]) == pytest.approx((70, 3))
    assert first["turns"] > 1 and first["throughput"] and again == first
    assert "70 + 3" in cli("leaderboard")[1]


@pytest.mark.parametrize(("value", "text"), [(1520.4, "1,520/s"), (2.54, "2.5/s"), (0.5, "30/min"), (0.02, "1.2/min")])
def test_a_rate_is_written_in_the_unit_that_suits_it(value, text):
    assert rate(value) == text
