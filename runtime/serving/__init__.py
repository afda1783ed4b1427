"""For serving models: `launch.iter` and `batched`."""
