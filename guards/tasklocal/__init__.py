"""State that belongs to a coroutine: thread-locals are swapped in and out at each of its steps."""
