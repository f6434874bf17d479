"""Turn a spoken command into one of seven tool calls, on the SNIPS data."""

from envhub_voice_commands.env import VoiceCommands

__all__ = ["VoiceCommands"]
