"""The per-step hook: random trees of tasks against a model, and the tools it must live beside."""

import asyncio
import contextlib
import contextvars
import random
import sys
import types

import anyio
import pytest

import towline
from towline import CUDAGuard
from towline.guards.tasklocal import variables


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
async def test_an_eager_task_that_starts_another_keeps_what_it_then_sets(sim):
    async def child():
        grandchild = asyncio.create_task(asyncio.sleep(0))
        sim.set(2)
        await grandchild
        return sim.current()

    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    with towline.isolate():
        assert (await asyncio.create_task(child()), sim.current()) == (2, 0)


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


@pytest.fixture(params=["asyncio", "uvloop", "eager"])
def run_asyncio(request):
    """`run_asyncio(main)` runs an async function on each kind of asyncio loop in turn."""
    is_eager = request.param == "eager"
    if is_eager and sys.version_info < (3, 12):
        pytest.skip("eager tasks came with Python 3.12")
    library = pytest.importorskip("asyncio" if is_eager else request.param)

    def run_main(main, context=None):
        with asyncio.Runner(loop_factory=library.new_event_loop) as runner:
            if is_eager:
                runner.get_loop().set_task_factory(asyncio.eager_task_factory)
            return runner.get_loop().run_until_complete(in_a_task(main, context))

    async def in_a_task(main, context):
        return await asyncio.create_task(main(), context=context)

    return run_main


def test_random_trees_of_tasks_that_share_a_context_do_too(run_asyncio, sim):
    async def root(model, rng, group):
        with towline.DebugInfoGuard():  # until its first guard, a task shares the debug info
            await model.block(rng, AsyncioGroup(group), (0, True, {}), 4)

    async def main():
        for seed in range(20):
            model, shared = Model(sim, seed), contextvars.copy_context()
            async with asyncio.TaskGroup() as group:
                for index in range(4):
                    rng = random.Random(seed * 4 + index)
                    group.create_task(root(model, rng, group), context=shared)
            assert model.wrong == []
            assert shared.run(model.state) == (0, True, {})

    run_asyncio(main)


GUARDS = {
    "device": (CUDAGuard, lambda: (towline.current_device(), variables.device.get())),
    "grad": (
        lambda i: (towline.no_grad if i % 2 else towline.enable_grad)(),
        towline.is_grad_enabled,
    ),
    "debug info": (lambda i: towline.DebugInfoGuard(n=i), lambda: dict(towline.debug_info())),
    "keys": (lambda i: towline.include_keys(f"K{i}"), variables.keys.get),
}


@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize("steps", [(1, 1, 1), (3, 2, 1), (1, 3, 2)])
def test_tasks_that_share_a_context_each_see_their_own_guard(run_asyncio, guard, steps):
    enter, read = GUARDS[guard]
    shared, visits = contextvars.copy_context(), contextvars.ContextVar("visits", default=0)

    async def guarded(index):
        with enter(index):
            inside = read()
            for _ in range(steps[index - 1]):
                await asyncio.sleep(0)
                assert read() == inside == await towline.launch(read)
            visits.set(visits.get() + 1)
        return inside

    async def main():
        tasks = [asyncio.create_task(guarded(index), context=shared) for index in (1, 2, 3)]
        return await asyncio.gather(*tasks)

    with towline.testing.simulated_devices(4):
        outside = read()
        expected = [enter(index)(read)() for index in (1, 2, 3)]
        assert run_asyncio(main) == expected
        assert shared.run(read) == outside
    assert shared[visits] == 3, "the application's own variables are still shared"


def test_a_task_with_no_guard_gets_none_through_a_shared_context(run_asyncio, sim):
    async def read():
        return sim.current()

    async def guarded(done):
        with CUDAGuard(1):
            await done.wait()

    async def bystander(done):
        seen = [sim.current(), await asyncio.create_task(read()), sim.current()]
        seen += [await asyncio.create_task(read()), variables.device.get()]
        done.set()
        return seen

    async def main():
        shared, done = contextvars.copy_context(), asyncio.Event()
        tasks = [asyncio.create_task(fn(done), context=shared) for fn in (guarded, bystander)]
        return (await asyncio.gather(*tasks))[1]

    assert run_asyncio(main) == [0, 0, 0, 0, None]


@pytest.mark.parametrize("run_asyncio", ["asyncio", "uvloop"], indirect=True)
def test_a_child_that_is_given_its_parents_own_context_inherits_the_guard(run_asyncio, sim):
    shared = contextvars.copy_context()

    async def read():
        await asyncio.sleep(0)
        return sim.current()

    async def main():
        tasks = []
        for index in (1, 2):
            with CUDAGuard(index):
                tasks.append(asyncio.create_task(read(), context=shared))
        return await asyncio.gather(*tasks), sim.current()

    assert run_asyncio(main, shared) == ([1, 2], 0)


def test_a_guard_can_span_tasks_that_run_in_turn_in_one_context(sim):
    async def fixture():
        with CUDAGuard(1):
            yield

    async def call(fn, *args):
        return await fn(*args)

    async def read():
        return sim.current()

    with asyncio.Runner() as runner:
        runner.run(call(anext, generator := fixture()))
        assert (runner.run(read()), sim.current()) == (1, 0)
        runner.run(call(anext, generator, None))
        assert runner.run(read()) == 0


class OldStyle:
    """An awaitable whose `__await__` is a plain generator, as is the helper that has the guard."""

    def __init__(self, sim, after_throw):
        self.sim, self.after_throw = sim, after_throw

    def __await__(self):
        if self.after_throw:
            asyncio.current_task().cancel()
            with contextlib.suppress(asyncio.CancelledError):
                yield
        return (yield from self.guarded())

    def guarded(self):
        with on_device(1):
            seen = []
            asyncio.get_running_loop().call_soon(lambda: seen.append(self.sim.current()))
            inside = self.sim.current()
            yield
            return inside, self.sim.current(), *seen


@contextlib.contextmanager
def on_device(index):
    with CUDAGuard(index):
        yield  # to the `with` statement, so this is no suspension


@pytest.mark.parametrize("after_throw", [False, True])
@pytest.mark.parametrize("form", ["awaited", "a task of its own", "types.coroutine"])
def test_a_guard_in_a_generator_style_await_does_not_leak(run_asyncio, sim, form, after_throw):
    async def awaits(work):
        return await work

    @types.coroutine
    def delegates(work):
        return (yield from work.__await__())

    async def bystander():
        seen = set()
        for _ in range(3):
            seen.add(sim.current())
            await asyncio.sleep(0)
        return seen

    async def main():
        wrap = {"awaited": awaits, "types.coroutine": delegates}.get(form, lambda work: work)
        work = wrap(OldStyle(sim, after_throw))
        if form == "types.coroutine" and sys.version_info >= (3, 12):
            work = awaits(work)  # a generator can no longer be a task
        return await asyncio.gather(work, bystander())

    assert run_asyncio(main) == [(1, 1, 0), {0}]


def beside_a_bystander(run_asyncio, sim, inside):
    """Call `inside` in a guard, before the first suspension. Returns what both tasks got."""

    async def guarded():
        with CUDAGuard(1):
            inside()
            await asyncio.sleep(0)
            return sim.current()

    async def bystander():
        return sim.current()

    async def main():
        return await asyncio.gather(guarded(), bystander(), return_exceptions=True)

    hooks = sys.gettrace(), sys.getprofile()
    sys.settrace(None)
    try:
        return run_asyncio(main)
    finally:
        sys.settrace(hooks[0])
        sys.setprofile(hooks[1])


@pytest.mark.parametrize("tracer", [None, lambda *event: None], ids=["removed", "replaced"])
def test_a_guard_survives_a_change_of_the_trace_hook(run_asyncio, sim, tracer):
    assert beside_a_bystander(run_asyncio, sim, lambda: sys.settrace(tracer)) == [1, 0]


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="only Python 3.11 needs these hooks")
@pytest.mark.parametrize("how", ["kept for later", "both removed"])
def test_a_guard_that_has_lost_its_hook_raises(run_asyncio, sim, how):
    kept = []

    def remove_hooks():
        if how == "kept for later":
            kept.append(sys.gettrace())
        sys.settrace(None)
        sys.setprofile(None)

    error, _ = beside_a_bystander(run_asyncio, sim, remove_hooks)
    assert isinstance(error, towline.TowlineError) and "decorator" in str(error)
    assert sim.current() == 0


def test_a_launch_pays_nothing_for_guards_until_a_loop_has_used_one(script):
    script("""
        import asyncio
        from towline import *
        from towline.guards.context import carriers
        from towline.guards.tasklocal.variables import held

        async def main():
            with DebugInfoGuard(request="r1"):
                await launch(int)
            assert held not in dict(carriers.rewritten)
            with no_grad():
                assert held.get() and await launch(held.get) is None

        asyncio.run(main())
    """)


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
