"""`shared_array`: arrays that workers write in place, and how their views are pickled."""

from __future__ import annotations

import math
import operator
import os
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from towline.executors.core.finalizers import when_dropped
from towline.executors.process import libc
from towline.executors.remote import pickler
from towline.executors.remote.memory_files import memory_file
from towline.guards.errors import TowlineError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

# Not a weak collection, which drops an entry in Python code, where Ctrl-C would be lost.
_blocks: set[weakref.ref[Block]] = set()


class Block(libc.Mapping):
    """The memory of one shared array. It keeps its descriptor, to pass it to more workers."""

    def __init__(self, key: bytes, fd: int, size: int) -> None:
        when_dropped(self, os.close, fd)
        super().__init__(fd, size)
        self.key, self.fd = key, fd
        _blocks.add(weakref.ref(self, _blocks.discard))
        pickler.reduce_shared_view = _reduce


def find_block(key: bytes) -> Block | None:
    for block in _live_blocks():
        if block.key == key:
            return block
    return None


def _live_blocks() -> list[Block]:
    return [block for reference in _blocks.copy() if (block := reference())]


def shared_array(shape: int | Sequence[int], dtype: DTypeLike = float) -> NDArray[Any]:
    """A NumPy array of zeros that process workers write in place, as they do its views.

    Passing it to a task copies nothing. Its memory is freed when the last view of it goes.

    Args:
        shape: As for `numpy.zeros`.
        dtype: Any that holds no Python objects.

    Raises:
        TowlineError: If there is not enough memory.

    Example:
        >>> squares = towline.shared_array(4, int)
        >>> def fill(i):
        ...     squares[i] = i * i
        >>> towline.parallel_for(fill, range(4), on="process").result()
        >>> squares.tolist()
        [0, 1, 4, 9]
    """
    import numpy as np

    kind = np.dtype(dtype)
    sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    if kind.hasobject:
        raise TypeError("a shared array cannot hold Python objects; give it a numeric dtype")
    if any(size < 0 for size in sizes):
        raise ValueError(f"a shared array's sizes cannot be negative: {sizes}")
    size = max(math.prod(sizes) * kind.itemsize, 1)
    try:
        _check_fits(size)
        block = Block(os.urandom(8), memory_file(size), size)
    except OSError as error:
        raise TowlineError(f"cannot make a shared array of {size} bytes: {error}") from error
    return np.ndarray(sizes, kind, block.view())


def _check_fits(size: int) -> None:
    # Asked for more than it has, the kernel would fill all memory before it said no.
    if size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise OSError("that is more than this machine's memory")


def _reduce(array: Any) -> tuple[Block, tuple[Any, ...]] | None:
    """If `array` lies in a shared array: that block, and how to pickle it as a view."""
    address = array.__array_interface__["data"][0]
    for block in _live_blocks():
        if block.address <= address < block.address + block.size:
            layout = array.shape, array.dtype, address - block.address, array.strides
            return block, (_view, (block.key, *layout, array.flags.writeable))
    return None


def _view(key: bytes, shape: Any, dtype: Any, offset: int, strides: Any, writeable: bool) -> Any:
    import numpy as np

    block = find_block(key)
    assert block, "the message that is being read holds it"
    array = np.ndarray(shape, dtype, block.view(), offset, strides)
    array.flags.writeable = writeable
    return array
