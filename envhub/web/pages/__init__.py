"""What each page shows, gathered from the store. The server and the export share these."""
