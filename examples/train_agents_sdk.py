"""Train an agent of the OpenAI Agents SDK without changing it. Start `envhub serve`, install `openai-agents`, and run:

OPENAI_BASE_URL=http://127.0.0.1:8471/v1 OPENAI_API_KEY=none python examples/train_agents_sdk.py
"""

import asyncio
from statistics import fmean

from agents import Agent, AgentsException, ModelSettings, RunConfig, Runner, function_tool

from envhub.client import TrainableModel, gather

HELD_OUT = {"Ana": "north", "Ben": "south", "Chloe": "east", "Dara": "west"}
TRAINING = {"Eli": "west", "Fay": "north", "Gus": "east", "Hana": "south", "Ivan": "north", "Jo": "east"}
DESKS = HELD_OUT | TRAINING


@function_tool
def desk(name: str) -> str:
    """Where someone sits."""
    return DESKS.get(name, "unknown")


agent = Agent(name="reception", tools=[desk], model_settings=ModelSettings(tool_choice="required", max_tokens=32))

# All that follows is for training. The agent above is as it would be in production.


async def episode(model, name):
    async with model.trajectory() as trajectory:
        config = RunConfig(model=trajectory.model, tracing_disabled=True)  # Traces would go to OpenAI.
        try:
            result = await Runner.run(agent, f"Where does {name} sit?", run_config=config, max_turns=2)
        except AgentsException as error:  # Such as a call that was cut off.
            result = error.run_data
    looked_up = any(getattr(item, "output", None) == DESKS[name] for item in result.new_items)
    answered = looked_up and DESKS[name] in trajectory.calls[-1].reply.text
    trajectory.reward = 0.5 * looked_up + 0.5 * answered
    return trajectory


async def play(model, names):
    return await gather([[episode(model, name) for _ in range(8)] for name in names])


async def main():
    async with TrainableModel("reception") as model:
        before = await play(model, HELD_OUT)
        for step in range(1, 7):
            job = await model.train(await play(model, list(TRAINING)[step % 2 :: 2]), learning_rate=5e-4)
            print(f"step {step}: reward {job['steps'][0]['reward']:.2f}")
        after = await play(model, HELD_OUT)
    for name, groups in (("before", before), ("after", after)):
        print(f"held out, {name}: {fmean(one.reward for group in groups for one in group):.2f}")


if __name__ == "__main__":
    asyncio.run(main())
