"""2048: slide and merge tiles until one reaches the target."""

from envhub_2048.env import Game2048

__all__ = ["Game2048"]
