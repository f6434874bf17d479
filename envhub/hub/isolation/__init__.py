"""Running an environment in a worker process, behind the same API."""
