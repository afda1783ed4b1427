"""The per-thread registry, its shards, and their sync between processes."""
