"""Answer questions from a mailbox with search tools."""

from envhub_email_search.env import EmailSearch

__all__ = ["EmailSearch"]
