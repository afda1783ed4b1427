"""What all pools share: tasks, the queue, admission, and the `Backend` protocol."""
