"""towline inside an ASGI application."""

from towline.asgi.middleware import TowlineMiddleware

__all__ = ["TowlineMiddleware"]
