import asyncio
import json
import threading

import anthropic
import pytest

import envhub
from envhub.store.database import Store
from envhub.store.episodes import read_episodes
from envhub_trainer import train
from toy_envs import calling


def user(text):
    return [{"role": "user", "content": text}]


class Base(envhub.AgentEnv):
    rewards = (lambda answer: min(1, sum(map(str.isalpha, answer)) / 8),)


class Team(Base):
    """Two sub-agents at once, a lead that goes on for two turns, and then a compacted history."""

    async def agent(self, task, client):
        async def ask(messages):
            return (await client.chat.completions.create(model="any", messages=messages)).choices[0].message

        notes = await asyncio.gather(ask(user("North?")), ask(user("South?")))
        history = user(f"Notes: {notes[0].content} {notes[1].content}")
        history += [await ask(history), *user("Sum up")]
        summary = await ask(history)
        return (await ask(user(f"Summary: {summary.content}"))).content


def test_concurrent_requests_queue_as_observations():
    with Team() as env:
        seen = [env.reset(seed=0)[0], *(env.step(reply)[0] for reply in ("cold", "warm", "noted", "mixed"))]
        assert [one.messages[-1].text for one in seen] == [
            "North?",
            "South?",
            "Notes: cold warm",
            "Sum up",
            "Summary: mixed",
        ]
        assert env.step("abcd")[1:3] == (0.5, True)


def test_every_call_of_sub_agents_and_compacted_histories_is_trained_on(tiny_model):
    result = train(Team, model=tiny_model, steps=1, groups=1, max_tokens=6, eval_tasks=1, progress=False)
    with Store() as store:
        played = read_episodes(store, result.run, "train", 1)
    assert result.logprob_gap < 1e-3 and all(one.advantage is not None for one in played)
    for one in played:
        tokens = [call.tokens for call in one.trajectory.calls]
        assert len(tokens) == 5 and tokens[3].prompt[: len(tokens[2].prompt)] == tokens[2].prompt


class Plain(Base):
    def agent(self, task, client):
        self.thread = threading.current_thread()
        tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
        while True:
            try:
                chunks = client.chat.completions.create(
                    model="m", messages=user("Go"), tools=tools, stream=True, top_p=0.5
                )
            except Exception:
                continue
            calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
            word = json.loads(calls[0].function.arguments)["word"]
            if word == "disk":
                raise OSError("The disk is gone")
            return word


def test_a_plain_agent_streams_tool_calls_and_only_the_models_faults_are_scored():
    with Plain() as env:
        assert env.reset(seed=0)[0].tools[0].name == "look"
        assert env.step(calling("look", {"word": "abcdefgh"}))[1] == 1
        env.reset(seed=0)
        _, reward, done, _, info = env.step(calling("look", "{"))
        assert (reward, done, info["metrics"]) == (0, True, {"agent_failed": 1})
        env.reset(seed=0)
        with pytest.raises(OSError, match="disk"):
            env.step(calling("look", {"word": "disk"}))


def test_closing_stops_an_agent_that_retries_for_ever():
    with Plain() as env:
        env.reset(seed=0)
    env.thread.join(10)
    assert not env.thread.is_alive()


def test_an_agent_that_ignores_its_client_is_told():
    class Deaf(Base):
        async def agent(self, task, client):
            return "a"

    with pytest.raises(envhub.InputError, match="without a request"):
        Deaf().reset()


@pytest.mark.parametrize("ending", [SystemExit, asyncio.CancelledError])
def test_an_async_agent_that_exits_is_an_error_and_stops_no_other(ending):
    class Quitter(Base):
        async def agent(self, task, client):
            await client.chat.completions.create(model="any", messages=user("Go"))
            raise ending

    with Quitter() as env:
        for _ in range(2):
            env.reset(seed=0)
            with pytest.raises(envhub.EnvhubError, match=ending.__name__):
                env.step("a")


LOOK = {"type": "object", "properties": {"word": {"type": "string"}}}


class Responding(Base):
    async def agent(self, task, client):
        asked = {"model": "any", "tools": [{"type": "function", "name": "look", "parameters": LOOK}]}
        first = await client.responses.create(input="Go", **asked)
        [call] = first.output
        result = {"type": "function_call_output", "call_id": call.call_id, "output": json.loads(call.arguments)["word"]}
        async with client.responses.stream(input=[result], previous_response_id=first.id, **asked) as stream:
            return (await stream.get_final_response()).output_text


class Messaging(Base):
    client_library = "anthropic"

    def agent(self, task, client):
        look = anthropic.beta_tool(lambda word: word, name="look", input_schema=LOOK)
        asked = {"model": "any", "max_tokens": 9, "messages": user("Go"), "tools": [look], "stream": True}
        return client.beta.messages.tool_runner(**asked).until_done().content[0].text


@pytest.mark.parametrize("agent", [Responding, Messaging])
def test_a_tool_loop_in_responses_or_messages_gives_the_same_observations(agent):
    with agent() as env:
        assert env.reset(seed=0)[0].tools == (envhub.ToolSchema(name="look", parameters=LOOK),)
        asked, call, result = env.step(calling("look", {"word": "here"}))[0].messages
        assert (asked.text, call.tool_calls[0].name, result.role, result.text) == ("Go", "look", "tool", "here")
        assert result.tool_call_id == call.tool_calls[0].id and env.step("abcd")[1:3] == (0.5, True)
