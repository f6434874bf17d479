"""Matching pennies, with two seats and endless tasks."""

from itertools import count

import verifiers.v1 as vf

__all__ = ["Pennies", "Rounds"]


class Rounds(vf.Taskset[vf.Task, vf.TasksetConfig]):
    INFINITE = True

    def load(self):
        return (vf.Task(vf.TaskData(name=f"round {n}", prompt=None)) for n in count())


class Seats(vf.EnvConfig):
    matcher: vf.AgentConfig = vf.AgentConfig(harness={"id": "null"})
    dodger: vf.AgentConfig = vf.AgentConfig()
    question: str = "Pick [heads] or [tails]."


class Pennies(vf.Env[Seats]):
    async def run(self, task, agents):
        async with agents.matcher.interaction(task) as matcher, agents.dodger.interaction(task) as dodger:
            first = (await matcher.turn(f"Match. {self.config.question}")).last_reply
            second = (await dodger.turn(f"Dodge. {self.config.question}")).last_reply
        matcher.trace.record_reward("won", first == second)
        dodger.trace.record_reward("won", first != second)
