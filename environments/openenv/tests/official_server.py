"""Two small environments on the real openenv package, run in its venv. It prints the address of each."""

import socket
import threading

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server.http_server import create_fastapi_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from openenv.core.env_server.types import Action, Observation, State


class Climb(Action):
    rungs: int


class Height(Observation):
    height: int
    top: int


class LadderEnvironment(Environment):
    """It takes one session, and pays only at the end."""

    state = State()

    def reset(self, seed=None, top=3):
        self.height, self.top = 0, top
        return Height(height=0, top=top)

    def step(self, action):
        if action.rungs < 0:
            raise ValueError("the ladder only goes up")
        self.height += action.rungs
        done = self.height >= self.top
        return Height(height=self.height, top=self.top, done=done, reward=(self.height == self.top) if done else None)


class ShoutEnvironment(MCPEnvironment):
    state = State()

    def __init__(self):
        tools = FastMCP("shout")

        @tools.tool
        def shout(text: str) -> str:
            """Say it loudly."""
            return text.upper()

        super().__init__(tools)

    def reset(self, **options):
        return Observation(metadata={"task": "Shout hello."})

    def _step_impl(self, action, **options):
        return Observation()


if __name__ == "__main__":
    for parts in ((LadderEnvironment, Climb, Height), (ShoutEnvironment, CallToolAction, CallToolObservation)):
        listener = socket.create_server(("127.0.0.1", 0))
        server = uvicorn.Server(uvicorn.Config(create_fastapi_app(*parts), log_level="critical"))
        threading.Thread(target=server.run, args=([listener],)).start()
        print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    threading.Event().wait()  # Once the main thread ends, Python's executors take no more work.
