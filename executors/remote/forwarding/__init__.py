"""Forwarding a worker's log records, warnings and spans to the application."""
