"""`broadcast`: packed once, unpacked once in each worker, and freed with its last handle."""

import copy
import gc
import os
import pickle
import sys
import threading
import weakref
from functools import partial

import pytest
from support import work
from support.sync import PATIENCE, until

import towline
from towline import TowlineError, WorkerCrashed, broadcast, launch, parallel_map, stream

on_linux = pytest.mark.skipif(not os.path.exists("/proc/self/smaps"), reason="reads /proc")


class Marked:
    """It marks its gate whenever it is pickled, unpickled or freed."""

    def __init__(self, gate, is_copy=False):
        self.gate, self.is_copy = gate, is_copy
        if is_copy:
            gate.mark("unpacked")

    def __reduce__(self):
        self.gate.mark("packed")
        self.packed_on = threading.current_thread()
        return type(self), (self.gate, True)

    def __del__(self):
        self.gate.mark("copy freed" if self.is_copy else "original freed")


def get(handle, _=None):
    return handle.get()


def is_copy(handle, _=None):
    return handle.get().is_copy


@pytest.fixture
def np():
    return pytest.importorskip("numpy")


def test_a_handle_works_as_an_argument_in_a_closure_and_in_a_context_variable(pool):
    table = broadcast({n: n * n for n in range(50_000)})
    assert work.call(pool, lambda handles: handles["a"][0].get()[3], {"a": [table]}) == 9
    assert work.call(pool, lambda: table.get()[4]) == 16
    with work.bound(work.anything, table):
        assert work.call(pool, lambda: work.anything.get().get()[5]) == 25


def test_loops_streams_and_graphs_take_a_handle(pool):
    table = broadcast([0, 1, 4])
    assert parallel_map(lambda n: table.get()[n], range(3), on=pool).result() == [0, 1, 4]
    with stream(get, [table, table], on=pool) as results:
        assert list(results) == [[0, 1, 4]] * 2
    graph = towline.TaskGraph()
    assert graph.run(graph.options(on=pool)(get, graph.input("x")), x=table).result() == [0, 1, 4]


def test_on_threads_it_is_the_object_itself_and_is_never_pickled():
    value = work.WontPickle()
    assert launch(get, broadcast(value)).result() is value


def test_it_is_packed_once_and_unpacked_once_in_each_worker(make_processes, make_gate):
    pool, gate, meeting = make_processes(2), make_gate(), make_gate()
    handle = broadcast(Marked(gate))
    go = launch.options(on=pool)
    tasks = [go(lambda: meeting.meet(2) and is_copy(handle)) for _ in range(2)]
    tasks += [go(is_copy, handle) for _ in range(20)]
    assert all(task.result(PATIENCE) for task in tasks)
    assert gate.marks == ["packed", "unpacked", "unpacked"]


def test_a_worker_that_does_not_ask_for_it_does_not_unpack_it(processes, gate):
    handle = broadcast(Marked(gate))
    assert work.call(processes, repr, handle) == repr(handle)
    assert gate.marks == ["packed"]


def test_a_replacement_worker_gets_it_too(make_processes, gate):
    pool, handle = make_processes(), broadcast(Marked(gate))
    assert work.call(pool, is_copy, handle)
    with pytest.raises(WorkerCrashed):
        work.call(pool, work.die)
    assert work.call(pool, is_copy, handle)
    assert gate.marks == ["packed", "unpacked", "unpacked"]


@pytest.mark.parametrize("way", ["argument", "closure", "loop", "variable"])
def test_it_is_not_packed_on_the_event_loop(run, processes, gate, way):
    value = Marked(gate)
    handle, go = broadcast(value), launch.options(on=processes)

    async def main():
        if way == "variable":
            with work.bound(work.anything, handle):
                return await go(lambda: is_copy(work.anything.get()))
        if way == "loop":
            return all(await parallel_map(partial(is_copy, handle), range(9), on=processes))
        return await (go(is_copy, handle) if way == "argument" else go(lambda: is_copy(handle)))

    assert run(main)
    assert value.packed_on is not threading.current_thread()


def test_an_initializer_can_read_it(make_processes, gate):
    pool = make_processes(
        initializer=lambda words: gate.mark(words.get()), initargs=[broadcast("hello")]
    )
    gc.collect()
    work.call(pool, int)
    assert gate.marks == ["hello"]


@pytest.mark.parametrize("pool", ["process", "dask"], indirect=True)
def test_the_last_handle_frees_it_everywhere(pool, gate):
    handle = broadcast(Marked(gate))
    assert work.call(pool, is_copy, handle)
    del handle
    until(lambda: {"original freed", "copy freed"} <= set(gate.marks))


@pytest.mark.parametrize("pool", ["process", "dask"], indirect=True)
def test_a_handle_in_a_context_variable_is_freed_too(pool, gate):
    with work.bound(work.anything, broadcast(Marked(gate))):
        for _ in range(3):
            assert work.call(pool, lambda: is_copy(work.anything.get()))
    until(lambda: {"original freed", "copy freed"} <= set(gate.marks))


def test_a_large_value_with_a_cycle_is_freed_too(make_processes, gate, np):
    pool, value = make_processes(initializer=gc.disable), [Marked(gate), np.ones(100_000)]
    value.append(value)
    handle = broadcast(value)
    assert work.call(pool, lambda handle: handle.get()[0].is_copy, handle)
    del handle
    until(lambda: "copy freed" in gate.marks)


def test_a_queued_task_keeps_it_alive(make_processes, gate):
    go = launch.options(on=make_processes())
    held = go(gate.hold)
    tasks = [go(get, broadcast(n)) for n in range(5)]
    with work.bound(work.anything, broadcast(5)):
        tasks.append(go(lambda: work.anything.get().get()))
    gc.collect()
    gate.open()
    assert [task.result(PATIENCE) for task in (held, *tasks)] == ["held", *range(6)]


def test_a_scripts_global_handle_works_and_is_freed_when_it_is_replaced(script):
    script("""
        import os, towline
        from support.sync import until

        class Model:
            def __init__(self, name):
                self.name, self.owner = name, os.getpid()
            def greet(self):
                return f"{GREETING} {self.name}"
            def __del__(self, open=open, getpid=os.getpid):
                open(f"{self.name}-{self.owner == getpid()}", "w").close()

        def greet():
            return model.get().greet()

        with towline.ProcessPool(1) as pool:
            go = towline.launch.options(on=pool)
            GREETING, model = "hello", towline.broadcast(Model("a"))
            assert go(greet).result() == "hello a"
            GREETING = "goodbye"
            assert go(greet).result() == "goodbye a"
            model = towline.broadcast(Model("b"))
            until(lambda: os.path.exists("a-True") and os.path.exists("a-False"))
            assert go(greet).result() == "goodbye b"
    """)


def test_a_view_outlives_the_handle(make_processes, np):
    def keep(handle):
        work.kept_view = handle.get()[-3:]

    pool, handle = make_processes(), broadcast(np.arange(100_000))
    original = weakref.ref(handle.get())
    work.call(pool, keep, handle)
    del handle
    until(lambda: original() is None)
    assert work.call(pool, lambda: work.kept_view.tolist()) == [99_997, 99_998, 99_999]


@pytest.mark.parametrize("pool", ["process", "dask"], indirect=True)
def test_its_arrays_arrive_whole_and_read_only(pool, np):
    square = np.arange(90_000.0).reshape(300, 300)
    arrays = [square, square.T, square[::2, 1::3], square[:0], np.array(3), np.array(["a", "bc"])]
    arrays += [np.array([{}, None]), np.zeros(3, "i4,f8"), np.arange(3).astype("datetime64[s]")]
    handle = broadcast(arrays)
    assert not any(work.call(pool, lambda: [each.flags.writeable for each in handle.get()]))
    for got, sent in zip(work.call(pool, get, handle), arrays, strict=True):
        np.testing.assert_array_equal(got, sent, strict=True)
    assert square.flags.writeable


def test_a_frame_arrives_whole(processes):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(
        {"n": range(50_000), "word": "a", "kind": pd.Categorical([*"ab"] * 25_000)}
    )
    handle = broadcast(frame)
    total = work.call(processes, lambda: handle.get().groupby("word").n.sum())
    assert total.to_dict() == {"a": frame.n.sum()}


def test_a_write_to_a_tensor_stays_in_that_worker(processes, make_processes):
    torch = pytest.importorskip("torch")
    handle = broadcast(torch.zeros(100_000))
    assert work.call(processes, lambda: handle.get().add_(1).sum().item()) == 100_000
    assert work.call(make_processes(), lambda: handle.get().sum().item()) == 0
    assert handle.get().sum() == 0


@pytest.mark.parametrize("pool", ["thread", "process", "dask"], indirect=True)
def test_the_first_task_does_not_leave_its_inference_mode_on_the_value(pool):
    torch = pytest.importorskip("torch")
    model = broadcast(torch.nn.Linear(4, 4))

    def look(_):
        return model.get().weight.is_inference(), torch.is_inference_mode_enabled()

    with torch.inference_mode():
        assert work.call(pool, look, torch.ones(1)) == (False, True)


@on_linux
def test_a_pools_workers_share_one_copy_and_give_it_back(make_processes, gate, np):
    psutil = pytest.importorskip("psutil")

    def files(pid):
        with open(f"/proc/{pid}/maps") as maps:
            spans = [(line.split()[0].split("-"), line.split()[4]) for line in maps]
        return {inode for (a, b), inode in spans if 0 <= int(b, 16) - int(a, 16) - size < 9000}

    def read(handle):
        before = psutil.Process().memory_info()
        assert handle.get().sum() == size // 8
        after = psutil.Process().memory_info()
        gate.meet(2)
        return os.getpid(), after.rss - after.shared - (before.rss - before.shared)

    size, go = 80_000_000, launch.options(on=make_processes(2, initializer=np.ones, initargs=[1]))
    handle = broadcast(np.ones(size // 8))
    pids, grown = zip(
        *[task.result() for task in [go(read, handle), go(read, handle)]], strict=True
    )
    assert max(grown) < size / 10
    assert files(pids[0]) == files(pids[1]) != set()
    del handle
    until(lambda: not (files(pids[0]) or files(pids[1])))


@pytest.mark.parametrize("pool", ["process", "dask"], indirect=True)
@pytest.mark.parametrize("cls", [work.WontPickle, work.WontUnpickle])
def test_a_value_that_cannot_travel_fails_each_task_that_needs_it(pool, cls):
    handle = broadcast(cls())
    for _ in range(2):
        with pytest.raises(TowlineError, match=r"broadcast.*refuses to travel"):
            work.call(pool, get, handle)
    assert work.call(pool, abs, -1) == 1


@pytest.mark.parametrize("pool", ["process", "dask"], indirect=True)
def test_a_task_can_return_a_handle_and_pass_one_to_its_subtasks(pool):
    handle = broadcast([1, 2])
    assert work.call(pool, work.identity, handle).get() is handle.get()
    assert work.call(pool, broadcast, [3]).get() == [3]
    assert work.call(pool, work.call, "thread", get, handle) == [1, 2]


def test_one_value_can_hold_the_handle_of_another(pool):
    outer = broadcast({"inner": broadcast("deep")})
    assert work.call(pool, lambda: outer.get()["inner"].get()) == "deep"


def test_other_picklers_get_the_value():
    handle = broadcast([1])
    assert pickle.loads(pickle.dumps(handle)).get() == copy.deepcopy(handle).get() == [1]


def test_inline_tasks_see_a_read_only_copy(np):
    handle = broadcast(np.arange(3))
    with towline.testing.inline():
        assert work.call("process", lambda: handle.get().flags.writeable) is False


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_many_broadcasts_leave_no_descriptor(script):
    script("""
        import os, towline
        from support.sync import until

        def descriptors():
            return len(os.listdir("/proc/self/fd"))

        with towline.ProcessPool(1) as pool:
            go = towline.launch.options(on=pool)
            here = lambda: (descriptors(), go(descriptors).result())
            go(lambda handle: handle.get(), first := towline.broadcast(0)).result()
            before = here()
            for n in range(100):
                assert go(lambda handle: handle.get(), towline.broadcast(n)).result() == n
            until(lambda: here() == before)
    """)


@on_linux
def test_only_a_large_one_holds_a_descriptor_and_only_in_the_application(script):
    script("""
        import os, resource, towline

        def total(handles):
            return sum(len(handle.get()) for handle in handles)

        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        with towline.ProcessPool(1) as pool:
            go = towline.launch.options(on=pool)
            small = [towline.broadcast("a") for _ in range(300)]
            assert go(total, small).result() == 300
            descriptors = lambda: len(os.listdir("/proc/self/fd"))
            before = go(descriptors).result()
            large = [towline.broadcast(bytes(300_000)) for _ in range(20)]
            assert go(total, large).result() == 6_000_000
            assert go(descriptors).result() == before
            try:
                go(total, [towline.broadcast(bytes(300_000)) for _ in range(128)]).result()
            except towline.TowlineError as error:
                assert "Too many open files" in str(error) and "drop the handles" in str(error)
            else:
                raise AssertionError("no error")
    """)


@pytest.mark.parametrize("pool", ["dask"], indirect=True)
def test_a_cluster_is_told_of_freed_values_one_request_at_a_time(pool, gate, monkeypatch):
    from distributed import Client

    handles = [broadcast(Marked(gate)) for _ in range(20)]
    assert work.call(pool, lambda handles: all(map(is_copy, handles)), handles)
    under_way, most, run = [], [], Client.run

    async def counted(self, fn, *args, **options):
        under_way.append(fn.__name__)
        most.append(under_way.count("forget"))
        try:
            return await run(self, fn, *args, **options)
        finally:
            under_way.remove(fn.__name__)

    monkeypatch.setattr(Client, "run", counted)
    del handles
    until(lambda: gate.marks.count("copy freed") == 20)
    assert max(most) == 1
