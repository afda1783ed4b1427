"""The per-step hook: random trees of tasks against a model, and the tools it must live beside."""

import asyncio
import contextlib
import random
import sys

import anyio
import pytest

import towline
from towline import CUDAGuard


class Model:
    """Runs a random program, in which each task knows the state that it ought to see."""

    def __init__(self, sim, seed):
        self.sim, self.seed = sim, seed
        self.checks, self.wrong = 0, []

    def state(self):
        return self.sim.current(), towline.is_grad_enabled(), dict(towline.debug_info())

    def check(self, expected, where):
        self.checks += 1
        if self.state() != expected:
            self.wrong.append((self.seed, where, self.state(), expected))

    async def block(self, rng, group, expected, depth, isolated=False):
        for _ in range(rng.randint(1, 4)):
            action = rng.choice(["await", "launch"] + ["guard", "guard", "spawn", "cancel"] * depth)
            try:
                await self.act(action, rng, group, expected, depth, isolated)
            finally:
                self.check(expected, action)

    async def act(self, action, rng, group, expected, depth, isolated):
        if action == "await":
            await anyio.sleep(0)
        elif action == "launch":
            assert await towline.launch(self.state) == expected
        elif action == "spawn":
            child = random.Random(rng.random())
            group.start_soon(self.block, child, group, expected, depth - 1, isolated)
        elif action == "cancel":
            with anyio.CancelScope() as scope:
                group.start_soon(cancel_after, scope, rng.randint(0, 3))
                await self.block(rng, group, expected, depth - 1, isolated)
        else:
            await self.guard(rng, group, expected, depth - 1, isolated)

    async def guard(self, rng, group, expected, depth, isolated):
        device, grad, info = expected
        kind = rng.choice(["device", "switch", "grad", "info", "raw"])
        index = rng.randrange(3)
        with contextlib.ExitStack() as stack:
            if kind in ("device", "switch"):
                guard, device = stack.enter_context(CUDAGuard(index)), index
                if kind == "switch":
                    self.sim.set(rng.randrange(3))
                    guard.set_device(device := rng.randrange(3))
            elif kind == "grad":
                grad = bool(index)
                stack.enter_context(towline.enable_grad() if grad else towline.no_grad())
            elif kind == "info":
                info = {**info, f"key{index}": depth}
                stack.enter_context(towline.DebugInfoGuard(**{f"key{index}": depth}))
            else:
                if not isolated:
                    stack.enter_context(towline.isolate())
                stack.callback(self.sim.set, device)
                self.sim.set(device := index)
                isolated = True
            await self.block(rng, group, (device, grad, info), depth, isolated)

    async def main(self):
        rng = random.Random(self.seed)
        async with anyio.create_task_group() as group:
            for _ in range(4):
                group.start_soon(self.block, random.Random(rng.random()), group, (0, True, {}), 4)
            for _ in range(30):
                await anyio.sleep(0)
                self.check((0, True, {}), "bystander")


async def cancel_after(scope, steps):
    for _ in range(steps):
        await anyio.sleep(0)
    scope.cancel()


class AsyncioGroup:
    """anyio's own groups never start a task eagerly."""

    def __init__(self, group):
        self.start_soon = lambda fn, *args: group.create_task(fn(*args))


def test_random_trees_of_tasks_see_exactly_their_own_state(run, sim):
    for seed in range(12):
        model = Model(sim, seed)
        run(model.main)
        assert model.wrong == [] and model.checks > 30
        assert model.state() == (0, True, {})


@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came with Python 3.12")
@pytest.mark.parametrize("direct", [False, True])
async def test_random_trees_of_eager_tasks_do_too(sim, direct):
    loop = asyncio.get_running_loop()
    loop.set_task_factory(asyncio.eager_task_factory)
    for seed in range(12):
        model = Model(sim, seed)
        async with asyncio.TaskGroup() as group:
            for index in range(4):
                rng = random.Random(seed * 4 + index)
                root = model.block(rng, AsyncioGroup(group), (0, True, {}), 4)
                if direct:
                    root = asyncio.wait([asyncio.Task(root, loop=loop, eager_start=True)])
                group.create_task(root)
                model.check((0, True, {}), "parent")
        assert model.wrong == []


class Wrapped:
    """A coroutine behind a plain object, as tracing libraries' task factories make them."""

    def __init__(self, coro):
        self.coro = coro

    def send(self, value):
        return self.coro.send(value)

    def throw(self, *error):
        return self.coro.throw(*error)

    def close(self):
        self.coro.close()

    def __await__(self):
        return self.coro.__await__()


async def test_an_applications_task_factory_keeps_working(sim):
    made = []

    def factory(loop, coro, **options):
        made.append(coro)
        return asyncio.Task(Wrapped(coro), loop=loop, **options)

    async def guarded(index):
        with CUDAGuard(index):
            await asyncio.sleep(0)
            return sim.current(), await asyncio.create_task(read())

    async def read():
        return sim.current()

    asyncio.get_running_loop().set_task_factory(factory)
    assert await asyncio.gather(guarded(1), read(), guarded(2)) == [(1, 1), 0, (2, 2)]
    assert len(made) == 5


def test_a_guard_in_an_async_context_manager_covers_the_block(run, sim):
    @contextlib.asynccontextmanager
    async def on_device():
        with CUDAGuard(1):
            yield

    async def bystander(seen):
        seen.append(sim.current())

    async def main():
        seen = []
        async with anyio.create_task_group() as group:
            group.start_soon(bystander, seen)
            async with on_device():
                inside = [sim.current()]
                await anyio.sleep(0)
                inside.append(sim.current())
        return inside, seen, sim.current()

    assert run(main) == ([1, 1], [0], 0)


async def test_a_task_that_ends_inside_a_guard_leaves_nothing_behind(sim):
    async def careless(fail):
        CUDAGuard(1).__enter__()
        if fail:
            raise ValueError

    await asyncio.gather(careless(False), careless(True), return_exceptions=True)
    assert sim.current() == 0 and sys.getprofile() is None


async def test_a_dropped_coroutine_does_not_disturb_the_task_that_closes_it(sim):
    async def guarded():
        with CUDAGuard(1):
            await asyncio.Future()

    task = asyncio.create_task(guarded())
    await asyncio.sleep(0)
    with CUDAGuard(2):
        task.get_coro().close()
        assert sim.current() == 2
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    assert sim.current() == 0


def test_a_loop_that_cannot_be_hooked_is_refused(sim):
    class Sealed(asyncio.SelectorEventLoop):
        call_soon = property(lambda self: super().call_soon)

    async def main():
        with pytest.raises(towline.TowlineError, match="cannot follow tasks"), CUDAGuard(1):
            pass
        return sim.current()

    with asyncio.Runner(loop_factory=Sealed) as runner:
        assert runner.run(main()) == 0


TOOLS = {
    "nothing": ("", "", "assert sys.gettrace() is None and sys.getprofile() is None"),
    "cProfile": (PROFILE := "p = cProfile.Profile(); p.enable()", "", PROFILED := "profiled(p)"),
    "coverage": (
        COVER := "c = coverage.Coverage(data_file=None); c.start()",
        "",
        COVERED := "c.stop(); assert LINE[0] in c.get_data().lines(os.path.abspath(__file__))",
    ),
    "both": (f"{COVER}; {PROFILE}", "", f"{PROFILED}; {COVERED}"),
    "a debugger": ("Debugger().set_trace()", "", "sys.settrace(None); assert LINE[0] in STOPS"),
    "a breakpoint inside": (
        "",
        "Debugger().set_trace()",
        "sys.settrace(None); assert LINE[0] in STOPS",
    ),
}


@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
@pytest.mark.parametrize("tool", TOOLS)
def test_guards_and_other_tools_leave_each_other_working(script, library, tool):
    before, inside, after = TOOLS[tool]
    if "coverage" in before:
        pytest.importorskip("coverage")
    script(f"""
        import asyncio, bdb, cProfile, os, pstats, sys, {library}
        {"import coverage" if "coverage" in before else ""}
        from towline import CUDAGuard
        from towline.testing import simulated_devices

        LINE, STOPS = [], set()

        class Debugger(bdb.Bdb):
            def user_line(self, frame):
                if frame.f_globals is globals():
                    STOPS.add(frame.f_lineno)

        def marker():
            pass

        def profiled(p):
            p.disable()
            assert any(name == "marker" for _, _, name in pstats.Stats(p).stats)

        async def guarded():
            with CUDAGuard(1):
                {inside}
                await asyncio.sleep(0)
                LINE.append(sys._getframe().f_lineno); marker()
                return sim.current()

        async def bystander():
            return sim.current()

        async def main():
            assert await asyncio.gather(guarded(), bystander()) == [1, 0]

        runner = asyncio.Runner(loop_factory={library}.new_event_loop)
        with simulated_devices(2) as sim, runner as r:
            {before}
            r.run(main())
            {after}
    """)
