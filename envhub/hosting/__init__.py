"""Serving an environment to other trainers, over the OpenEnv protocol."""
