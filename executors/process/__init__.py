"""The process pool, its workers, and how values travel between them."""
