"""The mail index: importing, searching and reading."""
