"""Writing, checking and publishing an environment."""
