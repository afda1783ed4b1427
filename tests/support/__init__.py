"""Helpers that tests and their workers both import, so they stay light."""
