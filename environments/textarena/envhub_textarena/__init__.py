"""The games of the TextArena library."""

from envhub_textarena.env import TextArena

__all__ = ["TextArena"]
