import json

import pytest

import envhub
from endpoints import completion, refusal, serve
from envhub import Message, ToolCall
from example_files import calling, lines, lookup, requests, start


@pytest.fixture
def log(tmp_path):
    return lines(tmp_path / "log.jsonl", requests(map(lookup, range(30))))


def result_of(env, reply):
    return env.step(reply)[0].messages[-1].text


def test_a_logged_call_gets_its_result_and_any_other_is_an_error(log):
    env = envhub.make(log, episode="conversation")
    assert len(env.tasks()) == 30 and start(env, "parcel 7?").messages == tuple(lookup(7)[:2])
    assert result_of(env, Message.assistant(tool_calls=[ToolCall("search", '{ "text":"parcel 7" }')])) == "In depot 7."
    assert result_of(env, calling("search", "parcel 8")) == "In depot 8."
    assert result_of(env, calling("search", "parcel 99")).startswith("Error: there is no result")
    _, reward, done, _, info = env.step(calling("answer", "depot 7"))
    assert (reward, done) == (1, True)
    assert info["metrics"] == {"tool_calls": 3, "tool_errors": 1, "unseen": 1 / 3, "simulated": 0, "exact": 1}


def test_a_call_whose_result_varies_never_gets_another_conversations(tmp_path):
    chats = [[*lookup(n)[:2], calling("search", "mine"), *lookup(n)[3:]] for n in range(9)]
    env = envhub.make(lines(tmp_path / "log.jsonl", requests([*chats, lookup(9)])), episode="conversation")
    for number, expected in ((3, "In depot 3."), (9, "Error")):
        start(env, f"parcel {number}?")
        assert result_of(env, calling("search", "mine")).startswith(expected)


def test_the_user_says_what_the_log_has_and_a_text_can_be_the_final_answer(tmp_path):
    def chat(n):
        asking = [Message.user(f"Find order {n}."), Message.assistant("Which parcel?"), Message.user(f"Parcel {n}.")]
        return [*asking, *lookup(n)[2:4], Message.assistant(f"Depot {n}")]

    file = lines(tmp_path / "log.jsonl", requests(map(chat, range(8))))
    env = envhub.make(file, episode="conversation")
    start(env, "order 3.")
    assert result_of(env, "Its number, please?") == "Parcel 3."
    assert env.step("Depot 4")[1:3] == (0, True)
    played = envhub.play(file, "expert", env={"episode": "conversation"}, split="train")
    assert {(episode.reward, len(episode.calls)) for episode in played} == {(1, 3)}


def played_by_the_expert(tmp_path, *middle):
    """Return the texts that follow the question of a conversation with this middle."""
    chats = [[Message.user(f"Order {n}?"), *middle, Message.assistant(f"Depot {n}")] for n in range(4)]
    file = lines(tmp_path / "log.jsonl", [requests([chat])[-1] for chat in chats])
    [episode] = envhub.play(file, "expert", env={"episode": "conversation"}, n=1)
    assert episode.reward == 1
    return [message.text for message in episode.calls[-1].observation.messages[1:] if message.text]


def test_parallel_calls_in_a_message_each_keep_their_own_results(tmp_path):
    calls = [Message.assistant(tool_calls=[ToolCall("search", {"text": name}, id=name)]) for name in "ab"]
    assert played_by_the_expert(tmp_path, *calls, Message.tool("A", "a"), Message.tool("B", "b")) == ["A", "B"]


def test_a_text_that_nobody_answered_is_not_waited_for(tmp_path):
    assert played_by_the_expert(tmp_path, Message.assistant("Let me check."), *lookup(1)[2:4]) == ["In depot 1."]


def test_a_repeated_call_gets_each_result_and_what_the_user_then_said(tmp_path):
    call, (busy, found) = calling("search", "a"), (Message.tool(text, "call-1") for text in ("Busy.", "Found."))
    said = played_by_the_expert(tmp_path, call, busy, Message.user("Again."), call, found)
    assert said == ["Busy.", "Again.", "Found."]


def test_equal_numbers_make_equal_calls(tmp_path):
    chats = [[*lookup(n)[:2], calling("search", [n]), *lookup(n)[3:]] for n in range(4)]
    start(env := envhub.make(lines(tmp_path / "log.jsonl", requests(chats)), episode="conversation"), "parcel 2?")
    assert result_of(env, calling("search", [2.0])) == "In depot 2."


def guessing(observation):
    last = observation.messages[-1]
    return calling("answer", last.text) if last.role == "tool" else calling("search", "any parcel")


def test_a_simulator_answers_a_group_alike_sees_no_held_out_call_and_is_not_needed_to_verify(log, cli):
    asked = []

    def differently_each_time(path, body, headers):
        asked.append(json.loads(body["messages"][-1]["content"]))
        return completion(f"Guess {len(asked)}")

    with serve(differently_each_time) as url:
        settings = {"episode": "conversation", "simulator": f"small@{url}"}
        episodes = list(envhub.play(log, guessing, env=settings, n=1, rollouts=6))
        assert {episode.calls[-1].observation.messages[-1].text for episode in episodes} == {"Guess 1"}
        [result] = envhub.evaluate(log, guessing, env=settings, n=1, progress=False).results
    assert result.metrics["simulated"] == 1 and "tools from logs" in result.exam.labels
    assert cli("verify", result.id)[0] == 0
    [case] = asked
    assert (case["tool"]["name"], case["arguments"]) == ("search", {"text": "any parcel"})
    tasks = envhub.make(log, episode="conversation").tasks()
    may_show = [task for task in tasks if task.split == "train" or task.id == episodes[0].task]
    allowed = {f"In {json.loads(task.answer)['arguments']['text']}." for task in may_show}
    assert len(case["recorded"]) > 1 and {call["result"] for call in case["recorded"]} <= allowed


def test_a_simulators_failure_is_an_error_and_bad_arguments_never_reach_it(log):
    with serve(lambda *_: refusal(400, "No.")) as url:
        settings = {"episode": "conversation", "simulator": {"model": f"small@{url}", "retries": 0}}
        [episode] = envhub.play(log, guessing, env=settings, n=1)
        assert episode.error
        start(env := envhub.make(log, **settings), "parcel 7?")
        assert result_of(env, calling("search", 7)).startswith("Error: bad arguments for search")
