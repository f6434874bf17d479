"""Installing and removing environments, and the lock that records them."""
