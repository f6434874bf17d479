"""Tinker's API, translated onto the server's learner and sampler."""
