"""The usual rewards, for a ToolEnv's `rewards`. Each is named after its class, unless it is given a `name`."""

from envhub.parts.judge import Judge
from envhub.rewards.answers import final_answer
from envhub.rewards.stock import Exact, Json, Length, Math, Numeric, Pattern
from envhub.rewards.tool_calls import ToolCalls

__all__ = ["Exact", "Json", "Judge", "Length", "Math", "Numeric", "Pattern", "ToolCalls", "final_answer"]
