"""What an environment's author uses."""
