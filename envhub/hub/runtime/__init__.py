"""Giving an environment its dependencies, with the host's packages untouched."""
