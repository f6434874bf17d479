"""A file of examples or logs as an environment."""
