"""Writing a run's model so that it works with no envhub."""
