"""Train an agent of the OpenAI Agents SDK without changing it. It needs `envhub serve`, and `openai-agents`."""

import asyncio
from statistics import fmean

from agents import Agent, AgentsException, ModelSettings, OpenAIChatCompletionsModel, RunConfig, Runner, function_tool

from envhub.client import TrainableModel, Trajectory, gather

DESKS = {"Ana": "north", "Ben": "south", "Chloe": "east", "Dara": "west"}


@function_tool
def desk(name: str) -> str:
    """Where someone sits."""
    return DESKS[name]


agent = Agent(name="reception", tools=[desk], model_settings=ModelSettings(tool_choice="required", max_tokens=16))

# All that follows is for training. The agent above is as it would be in production.


async def episode(model, name):
    served = OpenAIChatCompletionsModel(model.name, model.openai_client())
    config = RunConfig(model=served, tracing_disabled=True)
    with Trajectory(reward=0.0) as trajectory:
        try:
            result = await Runner.run(agent, f"Where does {name} sit?", run_config=config, max_turns=3)
        except AgentsException:
            return trajectory
    looked_up = any(getattr(item, "output", None) == DESKS[name] for item in result.new_items)
    named = any(name in call.arguments for call in trajectory.calls[0].reply.tool_calls)
    trajectory.reward = 0.2 * named + 0.4 * looked_up + 0.4 * (looked_up and DESKS[name] in result.final_output)
    return trajectory


async def main(steps=6):
    async with TrainableModel("reception") as model:
        for step in range(1, steps + 1):
            groups = await gather([[episode(model, name) for _ in range(8)] for name in list(DESKS)[step % 2 :: 2]])
            await model.train(groups, learning_rate=5e-4)
            print(f"step {step}: reward {fmean(one.reward for group in groups for one in group):.2f}")


if __name__ == "__main__":
    asyncio.run(main())
