"""Where a task runs: `Task`, the pools, the worker process and its transport."""
