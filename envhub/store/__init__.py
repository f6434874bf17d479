"""The SQLite store of runs and episodes."""
