"""Running a generator as a task: what all pools share."""
