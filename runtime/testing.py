"""For tests of code that uses towline."""

from __future__ import annotations

from towline.executors import inline_switch
from towline.executors.core.admission import all_pools
from towline.guards.cuda.simulation import simulated_devices

__all__ = ["inline", "simulated_devices"]


class inline:
    """Run the work of process and cluster pools on threads of this process, for a `with` block.

    Arguments, results and state are still pickled. So mocks, captured output, coverage and
    `breakpoint()` work, and a value that could not travel still fails. It applies to launches from
    every thread. The environment variable `TOWLINE_INLINE=1` and the pytest fixture
    `towline_inline` do the same.

    Example:
        >>> import os
        >>> from towline.testing import inline
        >>> with inline():
        ...     towline.launch.options(on="process")(os.getpid).result() == os.getpid()
        True
    """

    def __enter__(self) -> None:
        from towline.executors.remote.inline import wrap

        for pool in list(all_pools):
            wrap(pool)
        inline_switch.blocks.append(self)

    def __exit__(self, *exc_info: object) -> None:
        inline_switch.blocks.remove(self)
