"""`isolate`, the grad modes, debug info and the local key set."""

import threading

import anyio
import pytest
from support import work

import towline
from towline import DebugInfoGuard, debug_info, is_grad_enabled, isolate, launch, no_grad
from towline.guards.context import carriers
from towline.guards.tasklocal import variables


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def overlapping(run, enter, read):
    """Two blocks of two tasks, the first to begin ending first. Returns what each task read."""
    seen = {}

    async def inside(name, begun, go):
        with isolate():
            with enter():
                begun.set()
                await go.wait()
                seen[name] = read()
            await anyio.sleep(0)
            seen[f"after {name}"] = read()

    async def main():
        events = [(anyio.Event(), anyio.Event()) for _ in "ab"]
        async with anyio.create_task_group() as group:
            for name, (begun, go) in zip("ab", events, strict=True):
                group.start_soon(inside, name, begun, go)
                await begun.wait()
            seen["bystander"] = read()
            for _, go in events:
                go.set()
                await anyio.sleep(0)
        seen["end"] = read()

    run(main)
    return {seen.pop("a"), seen.pop("b")}, set(seen.values())


@pytest.mark.parametrize("block", ["no_grad", "inference_mode", "autocast", "device"])
def test_isolate_keeps_torchs_own_blocks_apart(run, torch, block):
    def read():
        product = torch.ones(2, 2, requires_grad=True) @ torch.ones(2, 2)
        return product.requires_grad, product.is_inference(), product.dtype, product.device.type

    argument = {"autocast": ["cpu"], "device": ["meta"]}.get(block, [])
    outside = read()
    with getattr(torch, block)(*argument):
        inside = read()
    assert inside != outside
    assert overlapping(run, lambda: getattr(torch, block)(*argument), read) == ({inside}, {outside})


def test_isolate_keeps_a_raw_device_switch_and_a_registered_thread_local(run, sim):
    mine = threading.local()
    mine.value = "thread's"

    async def switch(index):
        with isolate():
            sim.set(index)
            mine.value = index
            await anyio.sleep(0)
            assert (sim.current(), mine.value, await launch(sim.current)) == (index,) * 3

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(switch, 1)
            group.start_soon(switch, 2)
            await anyio.sleep(0)
            assert (sim.current(), mine.value) == (0, "thread's")

    towline.register_state("mine", lambda: mine.value, lambda v: setattr(mine, "value", v))
    try:
        run(main)
    finally:
        carriers.deactivate("mine")
    assert (sim.current(), mine.value) == (0, "thread's")


def test_a_state_guard_holds_across_awaits_too(run, sim):
    with towline.CUDAGuard(2):
        state = towline.ThreadLocalState()
    inside, outside = overlapping(run, lambda: towline.ThreadLocalStateGuard(state), sim.current)
    assert (inside, outside) == ({2}, {0})


def test_grad_guards_are_torchs_own_modes_for_one_task(run, torch):
    seen = []

    async def bystander():
        seen.append((torch.is_grad_enabled(), torch.is_inference_mode_enabled()))

    @towline.inference_mode()
    async def infer():
        await anyio.sleep(0)
        assert torch.ones(1).is_inference() and not is_grad_enabled()
        assert (await launch(torch.ones, 1)).is_inference()

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(bystander)
            with no_grad():
                await anyio.sleep(0)
                assert not torch.is_grad_enabled()
                with towline.enable_grad():
                    await anyio.sleep(0)
                    assert torch.is_grad_enabled() and is_grad_enabled()
                assert not await launch(torch.is_grad_enabled)
            group.start_soon(infer)
            group.start_soon(bystander)
        with torch.no_grad():
            assert not is_grad_enabled()

    run(main)
    assert seen == [(True, False)] * 2 and torch.is_grad_enabled()


def test_grad_mode_works_without_torch_and_reaches_a_process(script):
    script("""
        import sys
        from towline import *

        with no_grad():
            assert not is_grad_enabled() and not launch(is_grad_enabled).result()
            assert not launch.options(on="process")(is_grad_enabled).result()
            keeps_its_own = ThreadLocalState(keep_grad_mode=False)
        assert launch.options(on="process")(is_grad_enabled).result()
        assert keeps_its_own.run(is_grad_enabled) and "torch" not in sys.modules
    """)


def test_torch_obeys_guards_that_were_entered_before_it_was_imported(script, torch):
    script("""
        import asyncio
        from towline import *

        def in_torch():
            import torch
            return torch.is_grad_enabled()

        async def guarded():
            with no_grad():
                remote = launch.options(on="process")(in_torch)
                assert not in_torch()
                await asyncio.sleep(0)
                assert not in_torch() and not await remote

        async def isolated():
            with isolate():
                await asyncio.sleep(0)
                import torch
                with torch.autocast("cpu"):
                    await asyncio.sleep(0)
                    assert torch.is_autocast_enabled("cpu")

        async def bystander():
            import torch
            for _ in range(3):
                assert in_torch() and not torch.is_autocast_enabled("cpu")
                await asyncio.sleep(0)

        async def main():
            await asyncio.gather(isolated(), guarded(), bystander())

        asyncio.run(main())
    """)


def read_debug_info():
    return dict(debug_info())


def test_debug_info_nests_travels_and_cannot_be_changed(pool):
    with DebugInfoGuard(request="r1", stage="a"):
        with DebugInfoGuard(stage="b"):
            assert work.call(pool, read_debug_info) == {"request": "r1", "stage": "b"}
        assert debug_info() == {"request": "r1", "stage": "a"}
        with pytest.raises(TypeError):
            debug_info()["stage"] = "c"
    assert debug_info() == {} == work.call(pool, read_debug_info)


@DebugInfoGuard(stage="decode")
def fail_in_a_stage():
    raise ValueError


def test_debug_info_is_in_the_notes_of_a_tasks_error(pool):
    with DebugInfoGuard(request="r1"):
        tasks = [
            launch.options(on=pool)(work.fail),
            towline.parallel_for(int, ["x"], on=pool),
            launch.options(on=pool)(fail_in_a_stage),
        ]
    notes = [[n for n in t.exception().__notes__ if n.startswith("Debug")] for t in tasks]
    assert notes == [["Debug info: request='r1'"]] * 2 + [
        ["Debug info: request='r1', stage='decode'"]
    ]


def read_keys():
    return variables.keys.get()


def test_the_key_set_nests_and_travels(pool):
    with towline.include_keys("A", "B"), towline.exclude_keys("B"):
        assert work.call(pool, read_keys) == ({"A", "B"}, {"B"})
    assert work.call(pool, read_keys) is None
    with pytest.raises(TypeError, match="a dispatch key or its name"):
        towline.include_keys(3)
