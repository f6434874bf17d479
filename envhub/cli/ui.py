"""The `ui` command."""


def ui() -> None:
    """Browse environments, results, runs and episodes."""
