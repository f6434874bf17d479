"""Murder mysteries to solve by deduction: who, with what, where, when and why."""

from envhub_temporal_clue.env import TemporalClue

__all__ = ["TemporalClue"]
