"""Where questions come from: a file, a model, or facts in the mail."""
