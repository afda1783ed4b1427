"""Context variables that make 500 together with those of `work`. Workers import this module."""

from contextvars import ContextVar

ALL: list[ContextVar[str]] = [ContextVar(f"variable_{index}") for index in range(495)]
globals().update({variable.name: variable for variable in ALL})


def read() -> list[str | None]:
    return [variable.get(None) for variable in ALL]
