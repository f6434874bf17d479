"""Train an agent of the OpenAI Agents SDK without changing it. Start `envhub serve`, install `openai-agents`, and run:

OPENAI_BASE_URL=http://127.0.0.1:8471/v1 OPENAI_API_KEY=none python examples/train_agents_sdk.py
"""

import asyncio
import logging
from statistics import fmean

from agents import Agent, AgentsException, ModelSettings, RunConfig, Runner, function_tool

from envhub.client import TrainableModel, gather

HELD_OUT = {"Anna": "north", "Ben": "south", "Chloe": "east", "David": "west"}
TRAINING = {"Emma": "west", "Frank": "north", "Grace": "east", "Henry": "south"}
DESKS = HELD_OUT | TRAINING


@function_tool
def desk(first_name: str) -> str:
    """Where someone sits."""
    return DESKS.get(first_name, "unknown")


agent = Agent(name="reception", tools=[desk], model_settings=ModelSettings(tool_choice="required", max_tokens=40))

# All that follows is for training. The agent above is as it would be in production.


async def episode(model, name):
    async with model.trajectory() as trajectory:
        config = RunConfig(model=trajectory.model, tracing_disabled=True)  # Traces would go to OpenAI.
        try:
            result = await Runner.run(agent, f"Where does {name} sit?", run_config=config, max_turns=2)
            items, answer = result.new_items, result.final_output
        except AgentsException as error:  # The model ran out of tokens or of turns.
            items, answer = error.run_data.new_items, ""
    looked_up = any(getattr(item, "output", None) == DESKS[name] for item in items)
    trajectory.reward = 0.5 * looked_up + 0.5 * (looked_up and DESKS[name] in answer.lower())
    return trajectory


async def play(model, names, times):
    return await gather([[episode(model, name) for _ in range(times)] for name in names])


async def main(steps=5):
    async with TrainableModel("reception") as model:
        before = await play(model, HELD_OUT, 4)
        for step in range(1, steps + 1):
            job = await model.train(await play(model, list(TRAINING)[step % 2 :: 2], 8), learning_rate=5e-4)
            print(f"step {step}: reward {job['steps'][0]['reward']:.2f}")
        after = await play(model, HELD_OUT, 4)
    for name, groups in (("before", before), ("after", after)):
        print(f"held out, {name}: {fmean(one.reward for group in groups for one in group):.2f}")


if __name__ == "__main__":
    logging.getLogger("openai.agents").setLevel(logging.CRITICAL)  # It logs each reply that is cut off.
    asyncio.run(main())
