"""The CUDA guards, checked against the driver's own idea of the device."""

import asyncio
import copy
import pickle
import threading

import anyio
import pytest
from support.cuda import real_cupy

import towline
from towline import CUDAGuard, CUDAStreamGuard, DeviceError, OptionalCUDAGuard, launch


def test_the_device_holds_across_awaits_and_no_other_task_sees_it(run, gpus):
    seen = {0: set(), 1: set()}

    async def bystander():
        for _ in range(10):
            seen[0].add(gpus.current())
            await anyio.sleep(0)

    async def guarded():
        with CUDAGuard(1):
            for _ in range(5):
                await anyio.sleep(0)
                seen[1].add(gpus.current())
            await launch(int)
            seen[1].add(gpus.current())
        seen[0].add(gpus.current())

    async def main():
        async with anyio.create_task_group() as group:
            for fn in (bystander, guarded, bystander, guarded, bystander):
                group.start_soon(fn)

    run(main)
    assert seen == {0: {0}, 1: {1}} and gpus.current() == 0


@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
def test_no_callback_sees_the_device_whenever_it_was_queued(library, gpus):
    seen = []

    async def main():
        loop = asyncio.get_running_loop()
        done = loop.create_future()
        loop.call_soon(lambda: seen.append(gpus.current()))
        with CUDAGuard(1):
            loop.call_soon(lambda: seen.append(gpus.current()))
            done.add_done_callback(lambda _: seen.append(gpus.current()))
            loop.call_later(0.001, lambda: (seen.append(gpus.current()), done.set_result(None)))
            await done
            assert gpus.current() == 1

    with asyncio.Runner(loop_factory=pytest.importorskip(library).new_event_loop) as runner:
        runner.run(main())
    assert seen == [0, 0, 0, 0]


def test_the_device_is_right_in_the_handlers_of_a_cancelled_task(run, gpus):
    seen = []

    async def main():
        with anyio.move_on_after(0.001), CUDAGuard(1):
            try:
                await anyio.sleep_forever()
            except BaseException:
                seen.append(gpus.current())
                raise
            finally:
                with anyio.CancelScope(shield=True):
                    await anyio.sleep(0)
                seen.append(gpus.current())
        seen.append(gpus.current())

    run(main)
    assert seen == [1, 1, 0]


async def test_a_guard_first_entered_while_handling_a_cancellation_does_not_leak(sim):
    async def inner():
        try:
            await asyncio.Future()
        except asyncio.CancelledError:
            with CUDAGuard(2):
                await asyncio.sleep(0)
                return sim.current()

    async def outer():
        return await inner()

    task = asyncio.create_task(outer())
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.sleep(0)
    assert sim.current() == 0 and await task == 2


def test_tasks_started_inside_inherit_the_device_and_outlive_the_guard(run, gpus):
    seen = []

    async def child(go):
        seen.append(gpus.current())
        await go.wait()
        seen.append(gpus.current())

    async def main():
        go = anyio.Event()
        async with anyio.create_task_group() as group:
            with CUDAGuard(1):
                group.start_soon(child, go)
            await anyio.sleep(0)
            assert gpus.current() == 0
            go.set()

    run(main)
    assert seen == [1, 1]


def test_launches_and_loops_inherit_the_device_and_the_worker_gets_its_own_back(gpus):
    with towline.ThreadPool(1) as pool:
        with CUDAGuard(1):
            assert launch.options(on=pool)(gpus.current).result() == 1
            loop = towline.parallel_map(lambda _: gpus.current(), range(5), on=pool)
        assert loop.result() == [1] * 5
        assert launch.options(on=pool)(gpus.current).result() == 0
        assert launch.options(on=pool, device="cuda:1")(gpus.current).result() == 1


def test_the_device_travels_to_a_process(gpus, processes):
    there = launch.options(on=processes)
    with CUDAGuard(1):
        assert there(towline.current_device).result() == 1
    assert there(towline.current_device).result() == 0
    assert launch.options(on=processes, device=1)(towline.current_device).result() == 1


def test_a_guard_asks_the_driver_and_trusts_no_cache(run, sim):
    async def main():
        with CUDAGuard(1) as guard:
            sim.set(2)
            guard.set_device(1)
            assert sim.current() == 1
            with CUDAGuard("cuda:2") as inner:
                await anyio.sleep(0)
                assert (inner.original_device, inner.current_device, sim.current()) == (1, 2, 2)
                inner.set_index(0)
                await anyio.sleep(0)
                assert towline.current_device() == 0
            assert sim.current() == 1
            sim.set(2)
        assert (sim.current(), guard.original_device) == (0, 0)
        sim.set(2)  # outside any guard, this is the thread's, and lasts
        await anyio.sleep(0)
        assert sim.current() == 2

    run(main)


async def test_leaving_a_guard_does_not_undo_what_unguarded_code_set_meanwhile(sim):
    async def guarded():
        with CUDAGuard(1):
            await asyncio.sleep(0)
        return sim.current()

    task = asyncio.create_task(guarded())
    await asyncio.sleep(0)
    sim.set(2)
    assert await task == 0
    assert sim.current() == 2


def test_an_optional_guard_touches_nothing_until_it_has_a_device(run, sim):
    async def main():
        with OptionalCUDAGuard(None) as guard:
            assert (guard.original_device, guard.current_device) == (None, None)
            assert sim.contexts() == set()
            guard.reset_device(1)
            await anyio.sleep(0)
            assert (guard.original_device, guard.current_device, sim.current()) == (0, 1, 1)
            guard.reset()
            assert (guard.original_device, guard.current_device, sim.current()) == (None, None, 0)
            sim.set(2)
        assert sim.current() == 2

    run(main)


def test_restoring_a_thread_that_never_used_cuda_creates_no_context(sim):
    with CUDAGuard(1):
        launch(int).result()
    launch(int).result()
    assert sim.contexts() == {1}


def test_guards_decorate_plain_and_async_functions(run, sim):
    @CUDAGuard(1)
    def plain():
        return sim.current()

    @CUDAGuard(2)
    async def waiting(results):
        await anyio.sleep(0)
        results.append((sim.current(), plain()))

    async def main():
        results = []
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(waiting, results)
            await anyio.sleep(0)
            assert sim.current() == 0
        with anyio.move_on_after(0.001):
            await CUDAGuard(1)(anyio.sleep_forever)()
        return results, sim.current()

    assert run(main) == ([(2, 1)] * 3, 0)
    with pytest.raises(TypeError, match="cannot decorate a generator"):
        CUDAGuard(1)(lambda: (yield))


def test_a_stream_guard_holds_the_stream_and_its_device(run, gpu):
    last = gpu.count - 1
    with CUDAGuard(last):
        stream, other, default = gpu.stream(), gpu.stream(), gpu.current_stream()

    async def bystander():
        with CUDAGuard(last):
            assert gpu.current_stream() == default

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(bystander)
            with CUDAStreamGuard(stream):
                await anyio.sleep(0)
                with other:
                    pass
                assert (gpu.current(), gpu.current_stream()) == (last, stream)
                assert await launch(gpu.current_stream) == stream
                with CUDAStreamGuard(other):
                    await anyio.sleep(0)
                    assert gpu.current_stream() == other
                assert gpu.current_stream() == stream
        assert gpu.current() == 0
        await bystander()

    run(main)
    with pytest.raises(TypeError, match="needs a CUDA stream"), CUDAStreamGuard(3):
        pass


@pytest.mark.parametrize("bad", ["cpu", -1, "past", "cuda:-1", "cuda:x", None, 1.0, True])
def test_a_bad_device_lists_the_good_ones_and_changes_nothing(gpu, bad):
    bad = gpu.count if bad == "past" else bad
    with pytest.raises(DeviceError, match="the devices are cuda:0"), CUDAGuard(bad):
        pass
    with CUDAGuard(gpu.count - 1) as guard:
        with pytest.raises(DeviceError):
            guard.set_device(bad)
        assert gpu.current() == guard.current_device == gpu.count - 1
    assert gpu.current() == 0


def test_a_torch_device_names_a_device(sim):
    torch = pytest.importorskip("torch")
    with CUDAGuard(torch.device("cuda:2")), CUDAGuard(torch.device("cuda")):
        assert sim.current() == 2
    with pytest.raises(DeviceError), CUDAGuard(torch.device("cpu")):
        pass


def test_a_guard_belongs_to_one_block(sim):
    guard = CUDAGuard(1)
    for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
        with pytest.raises(TypeError, match="cannot be copied or pickled"):
            duplicate(guard)
    with pytest.raises(RuntimeError, match="only inside its `with` block"):
        guard.set_device(2)
    with guard, pytest.raises(RuntimeError, match="already in use"), guard:
        pass
    assert sim.current() == 0


def test_threads_have_their_own_guards(sim):
    barrier, seen = threading.Barrier(2), {}

    async def main(index):
        with CUDAGuard(index):
            barrier.wait()
            await asyncio.sleep(0)
            barrier.wait()
            seen[index] = sim.current()

    threads = [threading.Thread(target=asyncio.run, args=(main(i),)) for i in (1, 2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == {1: 1, 2: 2}


@pytest.mark.parametrize("hide_cupy", [True, False])
def test_with_no_gpu_the_error_says_what_is_missing(script, hide_cupy):
    if not hide_cupy:
        pytest.importorskip("cupy")
    done = script(f"""
        import os, sys
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        if {hide_cupy}:
            sys.modules["cupy"] = None
        import towline

        for ask in (towline.current_device, towline.DevicePool, towline.CUDAGuard(0).__enter__):
            try:
                ask()
            except towline.DeviceError as error:
                print(error)
        with towline.OptionalCUDAGuard(None):
            print(towline.launch(int).result())
    """)
    missing = "need CuPy" if hide_cupy else "finds no CUDA device"
    assert done.stdout.count(missing) == 3 and done.stdout.endswith("\n0\n")


@pytest.mark.gpu
def test_real_snapshots_and_guards_create_no_needless_context(script):
    if real_cupy().cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs 2 CUDA devices")
    script("""
        import ctypes, cupy, towline

        cuda = ctypes.CDLL("libcuda.so.1")
        towline.launch(int).result()
        assert cuda.cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p())) == 3, "CUDA was started"
        with towline.CUDAGuard(1):
            towline.launch(cupy.ones, 3).result()
        flags, active = ctypes.c_uint(), ctypes.c_int()
        cuda.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active))
        assert not active.value and cupy.cuda.runtime.getDevice() == 0
    """)
