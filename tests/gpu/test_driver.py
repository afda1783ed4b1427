"""What CUDA's documentation says of the driver. The stand-in must do it, and so must NVIDIA's.

Each test names the page of the CUDA Driver API reference that states the behaviour.
"""

import ctypes
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_void_p

import pytest
import stand_in
from stand_in import Mark
from support import libcuda
from support.libcuda import call, make, status
from support.sync import PATIENCE

pytestmark = pytest.mark.gpu

BLOCKING, NON_BLOCKING = 0, 1
LEGACY, PER_THREAD = c_void_p(1), c_void_p(2)
NOT_INITIALIZED, NO_DEVICE, INVALID_DEVICE, INVALID_CONTEXT = 3, 100, 101, 201
INVALID_HANDLE, NOT_READY, ILLEGAL_ADDRESS = 400, 600, 700
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED, CAPTURE_IMPLICIT = 900, 901, 906


@pytest.fixture(autouse=True)
def devices():
    """The number of devices. Device 0's context is bound."""
    try:
        if status("cuInit", 0):
            pytest.skip("there is no CUDA device")
    except OSError:
        pytest.skip("there is no CUDA driver")
    before = make("cuCtxGetCurrent")
    call("cuDeviceGetCount", byref(count := c_int()))
    bind(0)
    cell()  # now, since an allocation may wait for a held stream
    yield count.value
    call("cuCtxSetCurrent", before)


def bind(index):
    call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", index))


@functools.cache
def cell():
    return make("cuMemAlloc_v2", c_size_t(8))


def on_thread(fn, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fn, *args).result()


def event_of(stream):
    call("cuEventRecord", event := make("cuEventCreate", 0), stream)
    return event


@contextmanager
def held(stream):
    """Keep a stream busy with a host function, which any driver can run."""
    go = threading.Event()
    callback = ctypes.CFUNCTYPE(None, c_void_p)(lambda _: go.wait(PATIENCE))
    call("cuLaunchHostFunc", stream, callback, None)
    try:
        yield
    finally:
        go.set()
        call("cuStreamSynchronize", stream)


def work_in(stream):
    """An event that follows a new operation of the stream."""
    call("cuMemsetD8Async", cell(), 1, c_size_t(8), stream)
    return event_of(stream)


def test_nothing_works_before_cuinit_or_after_a_fork_and_a_context_is_made_on_demand(script):
    """Initialization; Primary Context Management."""
    script(f"""
        import os
        from ctypes import byref, c_int, c_void_p
        from support.libcuda import call, contexts, make, status

        assert status("cuDeviceGetCount", byref(c_int())) == {NOT_INITIALIZED}
        call("cuInit", 0)
        assert contexts() == set()
        make("cuDevicePrimaryCtxRetain", 0)
        assert contexts() == {{0}} and not make("cuCtxGetCurrent"), "retaining does not bind"
        if not (child := os.fork()):
            os._exit(status("cuInit", 0))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == {NOT_INITIALIZED}
    """)


def test_hidden_and_missing_devices_are_errors(script, devices):
    """Device Management; the Programming Guide's CUDA Environment Variables."""
    assert status("cuDeviceGet", byref(c_int()), devices) == INVALID_DEVICE
    script(f"""
        import os
        from support.libcuda import status

        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        assert status("cuInit", 0) == {NO_DEVICE}
    """)


def test_a_context_is_bound_to_one_thread_and_work_needs_one():
    """Context Management: cuCtxSetCurrent, cuCtxGetCurrent and cuCtxGetDevice."""

    def without_context():
        assert not make("cuCtxGetCurrent")
        assert status("cuCtxGetDevice", byref(c_int())) == INVALID_CONTEXT
        assert status("cuStreamCreate", byref(c_void_p()), 0) == INVALID_CONTEXT

    on_thread(without_context)
    assert make("cuCtxGetCurrent").value == make("cuDevicePrimaryCtxRetain", 0).value
    call("cuCtxSetCurrent", None)
    without_context()
    assert 0 in libcuda.contexts(), "unbinding does not destroy"


def test_a_stream_waits_for_what_an_event_stood_for_when_it_was_told_to():
    """Event Management: cuEventRecord, whose later calls do not affect an earlier wait."""
    first, second, idle = (make("cuStreamCreate", NON_BLOCKING) for _ in range(3))
    with held(first):
        call("cuStreamWaitEvent", second, event := event_of(first), 0)
        call("cuEventRecord", event, idle)
        call("cuEventSynchronize", event)
        call("cuEventDestroy_v2", event)
        after = work_in(second)
        assert status("cuEventQuery", after) == NOT_READY
    call("cuEventSynchronize", after)


def test_an_event_that_was_never_recorded_is_complete():
    """Event Management: cuEventRecord."""
    assert status("cuEventQuery", make("cuEventCreate", 0)) == 0


def test_an_event_is_recorded_on_its_own_device_and_waited_for_on_any(devices):
    """Event Management: cuEventRecord. Stream Management: cuStreamWaitEvent."""
    if devices < 2:
        pytest.skip("needs 2 CUDA devices")
    event = event_of(make("cuStreamCreate", NON_BLOCKING))
    bind(1)
    other = make("cuStreamCreate", NON_BLOCKING)
    assert status("cuEventRecord", event, other) == INVALID_HANDLE
    assert status("cuStreamWaitEvent", other, event, 0) == 0


@pytest.mark.parametrize("kind", ["blocking", "per-thread"])
def test_the_legacy_stream_and_the_blocking_ones_wait_for_each_other(kind):
    """Stream synchronization behavior."""
    other = PER_THREAD if kind == "per-thread" else make("cuStreamCreate", BLOCKING)
    apart = make("cuStreamCreate", NON_BLOCKING)
    for first, second in [(LEGACY, other), (other, LEGACY)]:
        with held(first):
            after = work_in(second)
            assert status("cuEventQuery", after) == NOT_READY
            call("cuEventSynchronize", work_in(apart))
        call("cuEventSynchronize", after)


def test_the_handle_of_the_per_thread_stream_means_another_stream_on_each_thread():
    """Stream synchronization behavior."""
    with held(PER_THREAD):
        on_thread(lambda: (bind(0), call("cuEventSynchronize", work_in(PER_THREAD))))
        assert status("cuStreamQuery", PER_THREAD) == NOT_READY


def test_a_destroyed_stream_finishes_its_work():
    """Stream Management: cuStreamDestroy."""
    first, second = (make("cuStreamCreate", NON_BLOCKING) for _ in range(2))
    with held(first):
        call("cuStreamWaitEvent", second, event_of(first), 0)
        after = work_in(second)
        call("cuStreamDestroy_v2", second)
    call("cuEventSynchronize", after)


def test_a_copy_to_pageable_memory_has_ended_when_its_call_returns():
    """API synchronization behavior."""
    stream, size = make("cuStreamCreate", NON_BLOCKING), c_size_t(8)
    source, target = ctypes.c_long(7), ctypes.c_long()
    call("cuMemcpyAsync", cell(), byref(source), size, stream)
    source.value = 8
    call("cuMemcpyAsync", byref(target), cell(), size, stream)
    assert target.value == 7


@pytest.mark.parametrize(
    ("theirs", "mine", "error"),
    [
        (libcuda.GLOBAL, libcuda.GLOBAL, CAPTURE_UNSUPPORTED),
        (libcuda.GLOBAL, libcuda.RELAXED, 0),
        (libcuda.THREAD_LOCAL, libcuda.GLOBAL, 0),
    ],
)
def test_a_global_capture_forbids_other_threads_unsafe_calls(theirs, mine, error):
    """Stream Management: cuThreadExchangeStreamCaptureMode."""

    def allocate():
        bind(0)
        call("cuThreadExchangeStreamCaptureMode", byref(c_int(mine)))
        return status("cuMemAlloc_v2", byref(c_void_p()), c_size_t(8))

    call("cuStreamBeginCapture_v2", stream := make("cuStreamCreate", NON_BLOCKING), theirs)
    got = on_thread(allocate)
    ended = status("cuStreamEndCapture", stream, byref(c_void_p()))
    assert (got, ended) == (error, CAPTURE_INVALIDATED if error else 0)
    call("cuEventSynchronize", work_in(stream))  # the error has passed


def test_asking_about_the_legacy_stream_fails_during_a_blocking_capture_but_spoils_nothing():
    """Stream Management: cuStreamIsCapturing."""
    with libcuda.capturing(make("cuStreamCreate", BLOCKING).value):
        assert status("cuStreamIsCapturing", LEGACY, byref(c_int())) == CAPTURE_IMPLICIT


@pytest.mark.stand_in
def test_an_illegal_access_is_sticky(script):
    """Data types: CUDA_ERROR_ILLEGAL_ADDRESS, after which any further work returns it too."""
    script(f"""
        import stand_in
        from ctypes import byref, c_void_p
        from support.libcuda import call, make, status

        call("cuInit", 0)
        call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", 0))
        stand_in.crash(0)
        assert [status("cuCtxSynchronize") for _ in range(2)] == [{ILLEGAL_ADDRESS}] * 2
        assert status("cuStreamCreate", byref(c_void_p()), 0) == {ILLEGAL_ADDRESS}
    """)


@pytest.mark.stand_in
def test_the_stand_in_notes_the_use_of_a_destroyed_handle():
    stream, event = make("cuStreamCreate", 0), make("cuEventCreate", 0)
    call("cuStreamDestroy_v2", stream)
    assert status("cuEventRecord", event, stream) == INVALID_HANDLE
    call("cuEventDestroy_v2", event)
    assert status("cuEventQuery", event) == INVALID_HANDLE
    assert set(stand_in.take_mistakes()) == {
        "a destroyed stream was used",
        "a destroyed event was used",
    }


@pytest.mark.stand_in
def test_the_stand_in_tells_an_order_by_events_from_one_by_luck():
    first, second = (make("cuStreamCreate", NON_BLOCKING) for _ in range(2))
    early, event, late = Mark(first.value), event_of(first), Mark(first.value)
    call("cuStreamSynchronize", first)
    assert not early.is_before(Mark(second.value))
    call("cuStreamWaitEvent", second, event, 0)
    after = Mark(second.value)
    assert early.is_before(after)
    assert not late.is_before(after) and not after.is_before(early)
