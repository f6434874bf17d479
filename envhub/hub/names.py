"""What an environment may be called."""

NAME_PATTERN = r"^[a-z0-9][a-z0-9-]{0,63}$"
COMMANDS = frozenset(
    (
        *("list", "search", "info", "install", "uninstall", "registry", "lock", "new", "check", "play", "publish"),
        *("eval", "leaderboard", "results", "verify", "ui"),
        *("train", "sft", "runs", "export", "forecast", "serve", "doctor", "help"),
    )
)
"""Names that are kept for envhub's own commands, because `envhub NAME ...` runs an environment's."""
