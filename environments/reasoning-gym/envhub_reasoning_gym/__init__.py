"""The tasks of the reasoning-gym library."""

from envhub_reasoning_gym.env import ReasoningGym

__all__ = ["ReasoningGym"]
