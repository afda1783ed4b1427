"""Waking and calling an event loop: one interface, with asyncio and trio behind it."""
