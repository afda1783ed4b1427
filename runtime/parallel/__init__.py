"""Tasks made of many calls: the parallel loops and streams."""
