"""`batched`, for serving models."""
