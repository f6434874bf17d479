"""Tic-tac-toe against a random or a perfect opponent."""

from envhub_tic_tac_toe.env import TicTacToe

__all__ = ["TicTacToe"]
