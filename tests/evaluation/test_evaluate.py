import itertools
import json
import random
import signal
import subprocess
import sys
import threading
from collections import Counter

import pytest
from gymnasium.wrappers import TransformReward

import envhub
from endpoints import completion, refusal, serve, tic_tac_toe_player
from envhub.evaluation.results import episodes_of
from envhub.store.database import Store
from toy_envs import Sums, Vowels

pytestmark = pytest.mark.usefixtures("no_waiting")


def evaluate(env="tic-tac-toe", models="model", /, **settings):
    return envhub.evaluate(env, models, progress=False, **{"n": 40, **settings}).results


def trajectories(result):
    with Store() as store:
        return [one.trajectory for one in episodes_of(store, result.id)]


def test_all_models_get_the_same_tasks_and_seeds_and_a_paired_difference():
    done = envhub.evaluate("tic-tac-toe", ["expert", "random"], n=60, progress=False)
    expert, chance = done.results
    starts = [
        [(one.task, one.seed, one.calls[0].observation) for one in trajectories(result)] for result in done.results
    ]
    assert starts[0] == starts[1] and len({task for task, *_ in starts[0]}) == 60
    [pair] = done.comparisons
    assert pair.difference == pytest.approx(expert.reward - chance.reward) and pair.ci95[0] > 0 and not pair.tied


def test_repeated_rollouts_give_pass_rates_and_the_share_of_groups_that_differ():
    class Four(Sums):
        def tasks(self):
            return [envhub.Task(id=n, prompt=str(n), answer="yes", split="test") for n in (0, 1, 2, 4)]

    seen = Counter()

    def right_n_times(observation):
        seen[n := int(observation.messages[-1].text)] += 1
        return "yes" if seen[n] <= n else "no"

    scores = evaluate(Four, right_n_times, rollouts=4, concurrency=1)[0].scores
    assert (scores.episodes, scores.reward, scores.learnable, scores.turns) == (16, 7 / 16, 0.5, 1)
    assert scores.pass_at == pytest.approx({1: 7 / 16, 2: (0 + 1 / 2 + 5 / 6 + 1) / 4, 4: 3 / 4})
    assert scores.pass_all == pytest.approx({1: 7 / 16, 2: (1 / 6 + 1) / 4, 4: 1 / 4})


def test_copies_of_a_task_do_not_narrow_the_interval():
    def first_free(observation):
        return observation.messages[-1].text.rpartition(":")[2].split(",")[0]

    once, often = (evaluate("tic-tac-toe", first_free, rollouts=rollouts)[0] for rollouts in (1, 8))
    assert once.ci95 == often.ci95 and often.scores.learnable == 0


def test_an_endpoint_that_fails_30_percent_of_requests_gives_the_clean_scores():
    dice, faults = random.Random(0), [refusal(429, "busy"), refusal(500, "oops"), None, (200, {"choices": []})]
    failed = []

    def flaky(*request):
        failed.append(dice.random() < 0.3)
        return dice.choice(faults) if failed[-1] else tic_tac_toe_player(*request)

    with serve(tic_tac_toe_player) as clean_url, serve(flaky) as flaky_url:
        clean, shaky = evaluate("tic-tac-toe", [f"m@{clean_url}", f"m@{flaky_url}"], rollouts=2, retries=20)
    timing = {"latency_p50", "latency_p95", "throughput"}
    assert clean.scores.model_dump(exclude=timing) == shaky.scores.model_dump(exclude=timing)
    assert clean.task_rewards == shaky.task_rewards and 0.2 < sum(failed) / len(failed) < 0.4 and clean.scores.learnable


def test_concurrency_is_bounded_and_used():
    gate, inside, most = threading.Barrier(5, timeout=30), [], []

    def answer(*_):
        inside.append(1)
        most.append(len(inside))
        gate.wait()
        inside.pop()
        return completion("none")

    with serve(answer) as url:
        assert evaluate(base_url=url, concurrency=5, timed=0, retries=0)[0].scores.errors == 0
    assert max(most) == 5


def test_tools_go_out_and_calls_come_back():
    def answer(path, body, headers):
        if body["messages"][-1]["role"] == "tool":
            return completion(body["messages"][-1]["content"])
        arguments = json.dumps({"a": int(body["messages"][-1]["content"].split()[2]), "b": 3})
        function = {"name": body["tools"][0]["function"]["name"], "arguments": arguments}
        return completion(None, tool_calls=[{"id": "x1", "type": "function", "function": function}])

    with serve(answer) as url:
        [result] = evaluate(Sums, base_url=url)
    assert (result.reward, result.scores.turns, result.metrics["tool_calls"]) == (1, 2, 1)


def test_cost_comes_from_the_users_prices_or_the_library_and_is_otherwise_unknown():
    def answer(path, body, headers):
        return completion("x", usage=None if body["model"] == "mute" else (100, 10))

    with serve(answer) as url:
        names, prices = ["mine", "gpt-4.1", "unheard-of", "mute"], {"mine": (3, 20), "mute": (1, 1)}
        scores = [result.scores for result in evaluate(Vowels, names, base_url=url, prices=prices, n=5)]
    # Two turns of 100 + 10 tokens. GPT-4.1 lists at $2 and $8 a million.
    assert [one.cost_per_1000 for one in scores] == [pytest.approx(1.0), pytest.approx(0.56), None, None]
    assert [(one.input_tokens, one.without_usage) for one in scores] == [(200, 0)] * 3 + [(None, 5)]


def test_a_bad_key_stops_at_once_and_is_kept_nowhere(cli, home, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-wrong-wrong")
    keys = []

    def answer(path, body, headers):
        keys.append(headers["authorization"])
        return refusal(401, "Incorrect API key sk-wrong-wrong")

    with serve(answer) as url:
        flags = "--base-url", url, "--api-key-env", "OPENAI_API_KEY", "--concurrency", 4, "--debug"
        code, _, err = cli("eval", "tic-tac-toe", "-m", "m", *flags)
    assert code == 1 and "OPENAI_API_KEY was refused" in err and "sk-wrong" not in err
    assert set(keys) == {"Bearer sk-wrong-wrong"} and len(keys) <= 4
    assert not any(b"sk-wrong" in file.read_bytes() for file in home.rglob("*") if file.is_file())


@pytest.mark.parametrize(("failures", "complete"), [(2, True), (3, False)])
def test_failed_episodes_are_counted_apart_and_too_many_make_a_result_incomplete(failures, complete):
    count = itertools.count()

    def sometimes(observation):
        if len(observation.messages) == 1 and next(count) < failures:
            raise OSError("down")
        return "aaaa"

    scores = evaluate(Vowels, sometimes)[0].scores
    assert (scores.reward, scores.episodes, scores.errors, scores.complete) == (1, 40, failures, complete)


def test_an_incomplete_evaluation_exits_with_1_and_the_same_command_plays_only_what_failed(cli):
    answered, up = Counter(), False

    def answer(path, body, headers):
        if body["model"] == "b" and body["seed"] % 4 == 0 and not up:
            return refusal(500, "down")
        answered[body["model"], body["seed"]] += 1
        return tic_tac_toe_player(path, body, headers)

    with serve(answer) as url:
        command = ("eval", "tic-tac-toe", "-m", "a", "-m", "b", "--base-url", url, "-n", 30, "--retries", 1, "--json")
        code, out, err = cli(*command)
        assert code == 1 and "b is incomplete" in err
        first = json.loads(out)["results"]
        up = True
        code, out, _ = cli(*command)
        second = json.loads(out)["results"]
        assert code == 0 and set(answered.values()) == {1}
        assert [one["id"] for one in first] == [one["id"] for one in second] and first[1]["errors"] > 0
        assert second[0]["reward"] == second[1]["reward"] and second[1]["errors"] == 0
        assert json.loads(cli(*command)[1])["results"][0]["id"] != first[0]["id"]


def test_an_endpoint_that_stays_down_is_given_up_on():
    with serve(lambda *_: refusal(500, "down")) as url:
        scores = evaluate(base_url=url, n=500, retries=0)[0].scores
    assert (scores.reward, scores.errors, scores.missing, scores.complete) == (None, 32, 468, False)


@pytest.mark.parametrize("how", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGKILL])
def test_an_interrupted_evaluation_resumes_without_paying_twice_and_needs_no_torch(how):
    answered, stalled, release, lock = Counter(), threading.Semaphore(0), threading.Event(), threading.Lock()

    def answer(path, body, headers):
        with lock:
            if answered.total() < 50 or release.is_set():
                answered[body["seed"]] += 1
                return tic_tac_toe_player(path, body, headers)
        stalled.release()
        release.wait(60)
        return None

    code = "import signal, sys; sys.modules['torch'] = None; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    code += "from envhub.cli.app import main; sys.exit(main())"
    with serve(answer) as url:
        command = [sys.executable, "-c", code, "eval", "tic-tac-toe", "-m", f"m@{url}", "-n", "30", "--json"]
        with subprocess.Popen([*command, "--concurrency", "4"], stderr=subprocess.PIPE, text=True) as process:
            assert all(stalled.acquire(timeout=60) for _ in range(4))
            process.send_signal(how)
            assert ("The same command resumes it" in process.stderr.read()) == (how == signal.SIGINT)
        release.set()
        [resumed] = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["results"]
        assert set(answered.values()) == {1} and answered.total() == round(resumed["turns"] * 30)
        assert (resumed["episodes"], resumed["reward"]) == (30, evaluate(base_url=url, n=30)[0].reward)


def test_a_run_its_adapter_and_its_base_are_evaluated_locally(tiny_model):
    from envhub_trainer import train

    trained = train(Vowels, model=tiny_model, run="r", steps=3, max_tokens=8, learning_rate=0.05, eval_tasks=3)
    models = [tiny_model, "run:r", "run:r@2", trained.adapter]
    base, latest, earlier, folder = evaluate(Vowels, models, n=3, split="val", max_tokens=8)
    assert (base.reward, latest.reward) == (trained.before.reward, trained.after.reward)
    assert (latest.model, earlier.model, latest.player.base) == ("run:r@3", "run:r@2", tiny_model)
    replies = [trajectories(result)[0].calls[0].reply for result in (base, latest, folder)]
    assert replies[0] != replies[1] == replies[2]
    with pytest.raises(envhub.InputError, match="It has: 2, 3"):
        evaluate(Vowels, "run:r@1")


def test_the_fingerprint_covers_the_test_and_not_the_model(tmp_path, monkeypatch):
    def fingerprint(env="tic-tac-toe", model="random", /, **settings):
        return evaluate(env, model, **{"n": 3, **settings})[0].exam.fingerprint

    assert fingerprint() == fingerprint("tic-tac-toe", "expert", rollouts=2, env={"opponent": "random"})
    changes = [{}, {"n": 4}, {"seed": 1}, {"split": "val"}, {"env": {"opponent": "perfect"}}]
    prints = [fingerprint(**change) for change in changes]
    prints.append(fingerprint(lambda: TransformReward(envhub.make("tic-tac-toe"), lambda reward: 2 * reward)))
    prints.append(fingerprint(lambda: TransformReward(envhub.make("tic-tac-toe"), lambda reward: 3 * reward)))

    monkeypatch.syspath_prepend(tmp_path)
    source = "from toy_envs import Vowels\nclass Mine(Vowels):\n    pass\n"
    (tmp_path / "my_env.py").write_text(source)
    from my_env import Mine

    prints.append(fingerprint(Mine, str))
    (tmp_path / "my_env.py").write_bytes(source.replace("\n", "\r\n").encode())
    assert fingerprint(Mine, str) == prints[-1]
    (tmp_path / "my_env.py").write_text(source + "RULE = 2\n")
    prints.append(fingerprint(Mine, str))
    for name, value in {"max_turns": 7, "data_version": lambda self: "v2", "judge": envhub.Judge(model="j")}.items():
        setattr(Mine, name, value)
        prints.append(fingerprint(Mine, str))
    assert len(set(prints)) == len(prints)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("tic-tac-to -m random", "Did you mean 'tic-tac-toe'"),
        ("tic-tac-toe -m random -m run:absent", "no run named 'absent'"),
        ("tic-tac-toe -m random -n 0", "n: "),
        ("tic-tac-toe -m random -n 1001 -r 1000", "at most 1,000,000"),
        ("tic-tac-toe -m random --price randon=1,2", "Did you mean 'random'"),
        ("tic-tac-toe -m random --price random=1", "MODEL=IN,OUT"),
        ("tic-tac-toe -m random --price random=-1,2", "prices.random"),
        ("tic-tac-toe -m m --base-url http://localhost/v1?key=hunter2", "OPENAI_API_KEY"),
        ("tic-tac-toe -m m --base-url ftp://localhost", "looks like"),
        ("tic-tac-toe -m m --api-key-env sk-hunter2", "api_key_env"),
    ],
)
def test_bad_input_is_refused_before_anything_is_played(cli, arguments, cause):
    code, _, err = cli("eval", *arguments.split())
    assert code == 2 and cause in err and "hunter2" not in err and len(err.splitlines()) == 1


def test_the_command_prints_the_table_or_the_promised_keys(cli):
    command = ("eval", "tic-tac-toe", "-m", "expert", "-m", "random", "-n", 20, "-r", 2)
    assert all(
        text in cli(*command)[1] for text in ("95% interval", "illegal", "pass^2", "can learn", "expert - random")
    )
    for result in json.loads(cli(*command, "--json")[1])["results"]:
        assert result.keys() >= {"id", "model", "episodes", "errors", "reward", "ci95", "metrics"}
        assert result["episodes"] == 40 and result["ci95"][0] < result["reward"] < result["ci95"][1]


def test_a_resumed_evaluation_still_says_which_parameters_were_refused():
    def reasoning(path, body, headers):
        refuses = "temperature" in body
        return refusal(400, "Unsupported: temperature") if refuses else tic_tac_toe_player(path, body, headers)

    with serve(reasoning) as sound, serve(lambda *request: refusal(500, "down")) as down:
        first, again = (evaluate("tic-tac-toe", [f"a@{sound}", f"b@{down}"], n=2, retries=0)[0] for _ in range(2))
    assert again.id == first.id and again.scores.refused_parameters == ("temperature",)


def test_a_model_named_in_two_ways_plays_once():
    with serve(tic_tac_toe_player) as url:
        assert len(evaluate("tic-tac-toe", ["m", f"m@{url}"], base_url=url, n=2)) == 1


@pytest.mark.parametrize("extra", [{"seed": 1}, {"temperature": 1}, {"api_key": "x"}, {"user": "sk-1234567890abcdef"}])
def test_extra_fields_neither_undo_the_sampling_nor_store_a_key(extra, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-1234567890abcdef")
    with pytest.raises(envhub.InputError, match="extra") as error:
        evaluate("tic-tac-toe", "random", extra=extra)
    assert "sk-" not in str(error.value)


def test_a_reply_that_the_token_limit_cut_counts_as_cut(caplog):
    status, body = completion("To add them, I first")
    body["choices"][0]["finish_reason"] = "length"
    with serve(lambda *request: (status, body)) as url:
        [result] = evaluate(Vowels, f"model@{url}", n=3)
    assert result.scores.truncated == 3 and "cut a reply of model in 3 of 3 episodes" in caplog.text


@pytest.mark.filterwarnings("ignore:.*more than its max_reward")
def test_rewards_over_max_reward_give_no_pass_rate():
    class Points(envhub.Env):
        def start(self, task):
            return "Go"

        def respond(self, message):
            return envhub.Step(rewards={"points": self.np_random.integers(10)}, done=True)

    [result] = evaluate(Points, lambda observation: "Done")
    assert result.reward > 1 and (result.scores.pass_at, result.scores.success_ci95) == ({}, None)


def documents(count, sound, read):
    """Make an environment with eight questions a document, listed in turn. Only the first `sound` can be scored."""

    class Documents(envhub.Env):
        def tasks(self):
            for question, document in itertools.product(range(8), range(count)):
                yield envhub.Task(id=f"{document}-{question}", split="test", prompt=str(document), cluster=document)

        def start(self, task):
            return task.prompt

        def respond(self, message):
            read.append(self.task.cluster)
            if self.task.cluster >= sound:
                raise OSError("It is missing.")
            return envhub.Step(rewards={"correct": 1}, done=True)

    return Documents


def test_a_local_model_takes_a_documents_tasks_together_and_a_few_broken_documents_do_not_end_its_test(tiny_model):
    read = []
    [result] = evaluate(documents(6, 1, read), tiny_model, n=48, rollouts=2, concurrency=1, timed=0, max_tokens=1)
    visits = [document for document, _ in itertools.groupby(read)]
    assert visits != sorted(visits) == [0, 1, 2, 3, 4, 5]
    assert (result.scores.errors, result.scores.missing) == (80, 0)


def test_a_local_model_gives_up_when_document_after_document_fails(tiny_model):
    [result] = evaluate(documents(20, 0, []), tiny_model, n=160, concurrency=16, timed=0, max_tokens=1)
    assert (result.scores.errors, result.scores.missing) == (128, 32)
