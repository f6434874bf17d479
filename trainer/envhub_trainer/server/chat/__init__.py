"""Answering agents, in each of the protocols of `envhub.llm.protocols`."""
