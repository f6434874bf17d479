"""A training run: its configuration, loop and checkpoints."""
