"""Policies, and the runner that plays them against environments."""
