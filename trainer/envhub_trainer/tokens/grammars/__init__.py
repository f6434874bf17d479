"""Grammars for replies: written from an observation, and matched token by token with llguidance."""
