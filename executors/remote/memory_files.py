"""Files in memory, which processes share by their descriptors."""

from __future__ import annotations

import os
import pickle
from collections.abc import Sequence

from towline.executors.remote.payload import lay_out

_MFD_CLOEXEC = 1


def memory_file(size: int) -> int:
    """A nameless file in memory. It is not under /dev/shm, so that mount's size is no limit."""
    fd = _memfd()
    is_in_memory = fd is not None
    if fd is None:
        import tempfile

        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    try:
        if is_in_memory:  # reserved now, so that running out is an error here and not a SIGBUS
            os.posix_fallocate(fd, 0, size)
        else:
            os.ftruncate(fd, size)
    except BaseException:
        os.close(fd)
        raise
    return fd


def _memfd() -> int | None:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("towline")
    # A Python built against an old libc, as conda's are, lacks the call even where libc has it.
    import ctypes

    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    if create is None:
        return None
    fd: int = create(b"towline", _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def file_of(parts: Sequence[Sequence[memoryview]]) -> int:
    """A new file with these parts, followed by where each is and by the length of that."""
    spans = lay_out(parts)
    index = pickle.dumps(spans)
    index += len(index).to_bytes(8)
    end = spans[-1][1]
    fd = memory_file(end + len(index))
    try:
        for part, (at, _) in zip([*parts, [memoryview(index)]], [*spans, (end, 0)], strict=True):
            for piece in part:
                while piece:  # one write takes at most 2 GiB
                    written = os.pwrite(fd, piece, at)
                    piece, at = piece[written:], at + written
    except BaseException:
        os.close(fd)
        raise
    return fd


def parts_of(contents: memoryview) -> list[memoryview]:
    """The reverse of `file_of`."""
    spans = pickle.loads(contents[-8 - int.from_bytes(contents[-8:]) : -8])
    return [contents[start:end] for start, end in spans]
