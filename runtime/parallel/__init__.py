"""Tasks made of many calls: what they share, and the parallel loops."""
