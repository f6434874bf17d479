"""`envhub email-search ...`"""
