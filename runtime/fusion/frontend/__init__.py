"""From a Python function to a graph of values: tracing, and the IR."""
