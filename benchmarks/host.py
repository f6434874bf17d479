"""Hold many sessions on one `envhub host`, and count its steps: python benchmarks/host.py [--sessions N] [--seconds S]

The clients play random legal tic-tac-toe from this process. Resets cost time, and do not count as steps. It exits with
1 below 1,000 steps a second.
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import time

import psutil
from websockets.asyncio.client import connect

TARGET = 1000


async def ask(session, kind, **data):
    await session.send(json.dumps({"type": kind, "data": data}))
    reply = json.loads(await session.recv())
    if reply["type"] == "error":
        raise RuntimeError(reply["data"])
    return reply["data"]


async def play(session, rng, until):
    """Return the seconds that each step took."""
    waits, result = [], {"done": True}
    while time.monotonic() < until:
        if result["done"]:
            result = await ask(session, "reset", seed=rng.randrange(2**31))
        free = re.findall(r"\d", result["observation"]["messages"][-1]["content"].rpartition(":")[2])
        started = time.monotonic()
        result = await ask(session, "step", message=rng.choice(free))
        waits.append(time.monotonic() - started)
    return waits


async def measure(url, host, count, seconds):
    sessions = [await connect(f"ws{url[4:]}/ws", proxy=None) for _ in range(count)]
    await asyncio.gather(*(ask(session, "reset") for session in sessions))
    started, cpu_before = time.monotonic(), sum(host.cpu_times()[:2])
    played = await asyncio.gather(*(play(one, random.Random(n), started + seconds) for n, one in enumerate(sessions)))
    elapsed, cpu = time.monotonic() - started, sum(host.cpu_times()[:2]) - cpu_before
    waits = sorted(wait for session in played for wait in session)
    print(f"{count} sessions took {len(waits):,} steps in {elapsed:.1f} s: {len(waits) / elapsed:,.0f} steps a second")
    print(f"The host: {len(waits) / cpu:,.0f} steps a CPU-second, in {host.memory_info().rss >> 20} MiB")
    print(
        f"A step's wait: median {waits[len(waits) // 2]:.3f} s, 99th percentile {waits[len(waits) * 99 // 100]:.3f} s"
    )
    await asyncio.gather(*(session.close() for session in sessions))
    return len(waits) / elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=10)
    arguments = parser.parse_args()
    options = ["--port", "0", "--max-sessions", str(arguments.sessions)]
    command = [sys.executable, "-m", "envhub", "host", "tic-tac-toe", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            if not (found := re.search(r" at (http\S+)", line := process.stderr.readline())):
                sys.exit(line)
            rate = asyncio.run(measure(found[1], psutil.Process(process.pid), arguments.sessions, arguments.seconds))
        finally:
            process.kill()
    return 0 if rate >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
