"""Snapshots of a thread's state, their carriers, and their way to another process and back."""
