"""A contextvars-extras registry, as an application would declare it."""

from contextvars_extras import ContextVarsRegistry


class Current(ContextVarsRegistry):
    user: str = "nobody"


current = Current()
