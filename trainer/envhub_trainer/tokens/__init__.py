"""Between messages and token ids, and the tree that merges them."""
