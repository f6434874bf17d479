"""The OpenAI-compatible training server."""
