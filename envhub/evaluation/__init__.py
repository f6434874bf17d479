"""Evaluation, statistics, the leaderboard and replay."""
