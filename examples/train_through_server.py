"""Teach a model to answer with the city alone. Start `envhub serve` first. This needs no torch."""

import asyncio
import random
from statistics import fmean

from envhub.client import TrainableModel, Trajectory, gather

CITIES = ["Lima", "Oslo", "Cairo", "Hanoi", "Quito", "Dakar", "Perth", "Porto", "Paris", "Tokyo", "Rome", "Delhi"]


async def episode(model, city, seed):
    messages = [{"role": "user", "content": f"I live in {city}. Name my city in one word."}]
    with Trajectory() as trajectory:
        reply = await model.openai_client().chat.completions.create(
            model=model.name, messages=messages, max_tokens=10, seed=seed
        )
    text = reply.choices[0].message.content
    trajectory.reward = len(city) / len(text) if city in text else 0.0
    return trajectory


async def play(model, cities, draws):
    return await gather([[episode(model, city, draws.getrandbits(31)) for _ in range(8)] for city in cities])


async def main():
    draws, held_out, training = random.Random(0), CITIES[:4], CITIES[4:]
    async with TrainableModel("cities") as model:
        before = await play(model, held_out, draws)
        for step in range(1, 9):
            job = await model.train(await play(model, draws.sample(training, 3), draws), learning_rate=5e-4)
            print(f"step {step}: reward {job['steps'][0]['reward']:.2f}")
        after = await play(model, held_out, draws)
    for name, groups in (("before", before), ("after", after)):
        print(f"held out, {name}: {fmean(one.reward for group in groups for one in group):.2f}")


asyncio.run(main())
