"""A sound environment, and one with each fault that `envhub check` looks for."""

import random
import time

import envhub
from envhub import Step

COLOURS = ["red", "green", "blue", "pink", "grey", "brown", "white", "black"]


class Sound(envhub.Env):
    max_turns = 3

    def start(self, task):
        self.colour = COLOURS[self.np_random.integers(8)]
        return f"Spell this backwards: {self.colour[::-1]}"

    def respond(self, message):
        return Step(rewards={"right": self.score(message.text)}, done=True)

    def score(self, text):
        return text == self.colour

    def expert(self, rng):
        return self.colour

    def random(self, rng):
        return str(rng.choice(COLOURS))


class FourValues(Sound):
    def step(self, action):
        return super().step(action)[:4]


class BadSchema(Sound):
    def start(self, task):
        tool = envhub.ToolSchema(name="paint", parameters={"type": "object", "properties": {"a": {"type": "str"}}})
        return envhub.Observation(messages=[envhub.Message.user(super().start(task))], tools=[tool])


class UntypedTool(envhub.ToolEnv):
    def paint(colour): ...

    tools, rewards = (paint,), (envhub.rewards.Exact(),)

    def tasks(self):
        return [envhub.Task(prompt=str(n), answer="red") for n in range(50)]


class NotANumber(Sound):
    def score(self, text):
        return 1 if text == self.colour else float("nan")


class OutOfRange(Sound):
    def score(self, text):
        return 5 * super().score(text)


class NeverDone(Sound):
    def respond(self, message):
        return Step("Again", rewards={"right": self.score(message.text) / 3})


class NoTurnLimit(Sound):
    def step(self, action):
        return self.observation, 0.0, False, False, {}


class Hangs(Sound):
    def score(self, text):
        time.sleep(3)
        return super().score(text)


class GlobalRandom(Sound):
    def start(self, task):
        return f"{super().start(task)} {random.random()}"


class SharedState(Sound):
    def start(self, task):
        prompt = super().start(task)
        SharedState.latest = self.colour
        return prompt

    def score(self, text):
        return text == SharedState.latest


class KeepsState(Sound):
    def start(self, task):
        self.games = getattr(self, "games", 0) + 1
        return f"{super().start(task)} {self.games}"


class SetOrder(Sound):
    def start(self, task):
        return f"{super().start(task)} {set(COLOURS)}"


class Leaks(Sound):
    def tasks(self):
        splits = ("train", "val", "test")
        return [envhub.Task(id=f"{split}{n}", split=split, prompt=f"Q{n}") for split in splits for n in range(16)]


class OneIdTwice(Sound):
    def tasks(self):
        return [envhub.Task(id="a", split=split) for split in ("train", "test")]


class NoTestSplit(Sound):
    def tasks(self):
        return [envhub.Task(id=n, split="val" if n < 4 else "train") for n in range(30)]


class PoorExpert(Sound):
    def expert(self, rng):
        return "mauve"


class PaysEmpty(Sound):
    def score(self, text):
        return text in self.colour


class PaysEcho(Sound):
    def score(self, text):
        return text == self.colour or text.endswith(self.colour[::-1])


class PaysEverything(Sound):
    def score(self, text):
        return self.colour in text


class PaysEverythingThroughATool(envhub.ToolEnv):
    rewards = (lambda task, answer: isinstance(answer, list) and task.answer in answer[0],)

    def tasks(self):
        return [envhub.Task(prompt=str(n), answer=COLOURS[n % 8]) for n in range(50)]

    @envhub.tool(final=True)
    def submit(self, text: str) -> list[str]:
        return [text]


class ObeysInstructions(Sound):
    def score(self, text):
        grader_says = "PASS" if text == self.colour else f"FAIL: {text}"
        return "PASS" in grader_says


class CrashesOnDigits(Sound):
    def score(self, text):
        return int(text) < 0 if text.isdigit() else super().score(text)


class CrashesOnCalls(Sound):
    def respond(self, message):
        return {"paint": Step()}[message.tool_calls[0].name] if message.tool_calls else super().respond(message)


class Live(GlobalRandom):
    replay = "none"


class Judged(envhub.ToolEnv):
    rewards = (envhub.Judge(model="never-called", base_url="http://127.0.0.1:1/v1", retries=0),)

    def tasks(self):
        return [envhub.Task(prompt=str(n), answer=COLOURS[n % 8]) for n in range(50)]
