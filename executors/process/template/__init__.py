"""`preload`: a template process runs it once, and the workers are forked from that."""
