"""Where packages come from: registries, git repositories, URLs and wheels."""
