"""A generator's items, on their way from a worker process to the reader."""
