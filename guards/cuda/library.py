"""What towline needs of a CUDA array library: its arrays, and its current streams."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from towline.guards.context.carriers import Settable, Setter


class Stream:
    """A stream as the driver knows it, whichever library made it."""

    __slots__ = ("device", "handle", "objects")

    def __init__(self, device: int, handle: Any, objects: dict[Any, Any] | None = None) -> None:
        self.device, self.handle = device, handle
        self.objects = objects or {}  # by carrier: its library's object, which may own the stream

    def __eq__(self, other: object) -> bool:
        return type(other) is Stream and (self.device, self.handle) == (other.device, other.handle)

    def __hash__(self) -> int:
        return hash(self.handle)


Streams = tuple[Stream, ...]  # at most one of each device, in the devices' order


class CurrentStreams(Settable):
    """The carrier of one library's current streams. Its value leaves out the default ones."""

    blank = ()

    def default(self, index: int) -> Stream:
        raise NotImplementedError

    def setters(self, value: Streams) -> list[Setter]:
        return []  # a stream means nothing in another process

    def on(self, value: Streams, index: int) -> Stream:
        """The current stream of a device."""
        for stream in value:
            if stream.device == index:
                return stream
        return self.default(index)

    def changes(self, value: Streams) -> Iterator[Stream]:
        """The streams that this thread must make current in order to have `value`."""
        now = self.capture()
        for index in {stream.device for stream in (*value, *now)}:
            if (wanted := self.on(value, index)) != self.on(now, index):
                yield wanted

    def including(self, value: Streams, stream: Stream) -> Streams:
        """`value`, with `stream` in its device's place."""
        before = [each for each in value if each.device < stream.device]
        after = [each for each in value if each.device > stream.device]
        return (*before, *([stream] if stream != self.default(stream.device) else []), *after)


# Takes the objects whose memory is watched in another way.
StopTracking = Callable[[Iterable[Any]], None]


class Library:
    streams: CurrentStreams

    def device(self) -> int | None:
        """The device that the library would use on this thread, if it has started CUDA."""
        raise NotImplementedError

    def as_stream(self, stream: object) -> Stream | None:
        """`None` unless `stream` is one of this library's."""
        raise NotImplementedError

    def device_of(self, value: object) -> int | None:
        """`None` unless `value` is one of this library's arrays, on a device.

        It goes by `type(value)`, since `isinstance` would make a lazy proxy load its object.
        """
        raise NotImplementedError

    def device_of_model(self, value: object) -> int | None:
        """`None` unless `value` is a model of this library's, with weights on a device."""
        return None

    def copy_here(self, array: Any) -> Any:
        """Queue a copy to the current device. A torch tensor is not given: it copies itself."""
        raise NotImplementedError

    def memory_owners(self, array: Any) -> Iterable[Any]:
        """The objects whose death frees an array's memory."""
        raise NotImplementedError

    def track_reuse(
        self, stream: Stream, before_reuse: Callable[[], object]
    ) -> StopTracking | None:
        """Start to track this thread's allocations, if the library allows it.

        If one outlives the tracking, and is later given out again under another tracking of
        `stream`, `before_reuse` is called first.
        """
        return None


class DeferringLibrary(Library):
    """One that, like torch, can have a current device other than the driver's.

    Selecting a device creates its context. So when torch returns to a device that has none, it only
    notes the index, leaves the driver where it was, and prefers its note from then on.
    """

    def follow(self, index: int) -> None:
        """Drop any note. The driver has just selected device `index`."""
        raise NotImplementedError

    def defer(self, index: int) -> None:
        """Go to a device as the library does on its way back, without creating a context."""
        raise NotImplementedError
