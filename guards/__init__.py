"""What state a task has: snapshots, carriers, guards and the per-thread registry."""
