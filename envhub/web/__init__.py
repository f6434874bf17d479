"""The viewer, and the static site."""
