"""Finding, installing and loading environments."""
