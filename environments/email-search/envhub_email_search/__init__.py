"""Answer questions from a mailbox with search tools."""
