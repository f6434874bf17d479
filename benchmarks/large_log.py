"""Load a log whose requests repeat a 4,000-token prompt: python benchmarks/large_log.py [--requests 100000]

The log takes 2.4 GB of a temporary folder. Each reader runs in a new process. Needs Linux.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MOST_SECONDS, MOST_MEGABYTES = 60, 1000
WORDS = "the a to order refund customer policy never always should account answer within days item shipping".split()  # noqa: SIM905
PROMPT_WORDS, TOOLS = 3000, 7
"""Each word is a token, and the tools' schemas are about 1,000 more."""
READERS = {
    "as an environment": "env = envhub.make(sys.argv[1]); env.reset(seed=0); tasks = env.tasks()",
    "load_tasks": "tasks = envhub.load_tasks(sys.argv[1])",
}
PROGRAM = """import envhub, resource, sys
{}
print(len(tasks), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"""


def write_log(file, requests):
    draws = random.Random(0)

    def words(count):
        return " ".join(draws.choices(WORDS, k=count))

    def tool(number):
        properties = {name: {"type": "string", "description": words(12)} for name in ("order", "reason", "note")}
        parameters = {"type": "object", "properties": properties, "required": ["order"]}
        function = {"name": f"action_{number}", "description": words(30), "parameters": parameters}
        return {"type": "function", "function": function}

    system, tools = {"role": "system", "content": words(PROMPT_WORDS)}, list(map(tool, range(TOOLS)))
    with file.open("w") as log:
        for number in range(requests):
            asked = {"role": "user", "content": f"About order {number}: {words(20)}"}
            function = {"name": f"action_{number % TOOLS}", "arguments": json.dumps({"order": str(number)})}
            call = {"id": f"call_{number}", "type": "function", "function": function}
            reply = {"role": "assistant", "content": None, "tool_calls": [call]}
            request = {"model": "large", "messages": [system, asked], "tools": tools}
            response = {"id": f"chat-{number}", "choices": [{"message": reply, "finish_reason": "tool_calls"}]}
            print(json.dumps({"request": request, "response": response}), file=log)


def is_within_limits(name, file, requests):
    began = time.monotonic()
    command = [sys.executable, "-c", PROGRAM.format(READERS[name]), file]
    tasks, kilobytes = map(int, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split())
    seconds, megabytes = time.monotonic() - began, kilobytes * 1024 / 1e6
    print(f"{name}: {tasks:,} tasks in {seconds:.1f} s and {megabytes:,.0f} MB", flush=True)
    return tasks == requests and seconds < MOST_SECONDS and megabytes < MOST_MEGABYTES


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_log(file := Path(folder, "requests.jsonl"), given.requests)
        print(f"{given.requests:,} requests in {file.stat().st_size / 1e9:.2f} GB", flush=True)
        verdicts = [is_within_limits(name, file, given.requests) for name in READERS]
    sys.exit(not all(verdicts))
