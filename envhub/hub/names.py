"""What an environment may be called."""

import re

NAME_PATTERN = r"^[a-z0-9][a-z0-9-]{0,63}$"
COMMANDS = frozenset(
    (
        *("list", "search", "info", "install", "uninstall", "registry", "lock", "new", "check", "play", "publish"),
        *("eval", "leaderboard", "results", "verify", "ui"),
        *("train", "sft", "runs", "export", "forecast", "serve", "host", "doctor", "help"),
    )
)
"""Names that are kept for envhub's own commands, because `envhub NAME ...` runs an environment's."""


def name_problem(name: str) -> str | None:
    """Why an environment cannot be published or installed under this name."""
    if not re.fullmatch(NAME_PATTERN, name):
        return f"{name[:80]!r} cannot name an environment. Use up to 64 lower-case letters, digits and dashes"
    if name in COMMANDS:
        return f"{name!r} cannot name an environment, because `envhub {name}` is a command. Pick another name"
    return None
