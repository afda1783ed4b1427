"""`ThreadDataRegistry` on pools: one identity, and exact totals however workers retire."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
from support import tallies
from support.sync import until

import towline
from towline import ThreadDataRegistry, launch, parallel_for, parallel_map


def test_the_total_is_exact_as_soon_as_a_task_has_been_awaited(pool, run):
    registry = ThreadDataRegistry(int)

    async def main():
        for expected in range(1, 40):
            await launch.options(on=pool)(registry.add, 1)
            assert registry.total() == expected
        await parallel_for(lambda n: registry.add(n), range(1000), on=pool)
        assert registry.total() == 39 + sum(range(1000))

    run(main)


def test_registries_that_an_import_makes_are_the_same_everywhere(pool):
    before = tallies.totals()
    parallel_for(tallies.count_everywhere, "a" * 50, on=pool).result()
    launch.options(on=pool)(tallies.table["hits"].add, 1).result()
    growth = [now - then for now, then in zip(tallies.totals(), before, strict=True)]
    assert growth == [50, 51, 100, 150, 50]


def test_registries_of_the_script_and_of_a_module_that_only_the_task_imports(script):
    done = script("""
        import sys, towline
        from collections import Counter

        counts = towline.ThreadDataRegistry(lambda: Counter())

        def count(word):
            from support import tallies

            counts.get()[word] += 1
            tallies.words.add({word: 2})

        with towline.ProcessPool(2, initializer=count, initargs=["start"]) as pool:
            towline.parallel_for(count, "ab" * 10, on=pool).result()
            from support import tallies

            print(counts.total()["a"], tallies.words.total()["b"], counts.total()["start"] > 0)
    """)
    assert (done.stdout, done.stderr) == ("10 20 True\n", "")


def test_a_worker_keeps_its_value_between_tasks(make_pool):
    registry, submit = ThreadDataRegistry(int), launch.options(on=make_pool())
    for _ in range(3):
        submit(lambda: registry.set(registry.get() + 1)).result()
    assert registry.total() == 3
    submit(registry.set, 7).result()
    assert list(registry.snapshot().values()) == [7]


@pytest.mark.parametrize("factory", [list, Counter])
def test_add_get_and_set_can_be_mixed(factory, make_pool):
    registry, submit = ThreadDataRegistry(factory), launch.options(on=make_pool())
    steps = [
        (lambda: registry.add(factory("a")), "a"),
        (lambda: registry.add(factory("bb")), "abb"),
        (lambda: registry.add(factory("c")), "abbc"),
        (lambda: registry.get().clear() or registry.add(factory("d")), "d"),
        (lambda: registry.add(factory("e")), "de"),
        (lambda: registry.set(factory("f")), "f"),
        (lambda: registry.add(factory("f")), "ff"),
    ]
    for step, expected in steps:
        submit(step).result()
        assert registry.total() == factory(expected)


class Pickled:
    """Marks a gate each time it is pickled."""

    def __init__(self, gate):
        self.gate = gate

    def __reduce__(self):
        self.gate.mark()
        return int, ()


def test_what_was_added_to_a_list_is_sent_once(make_processes, gate):
    registry = ThreadDataRegistry(list)
    parallel_for(
        lambda _: registry.add([Pickled(gate)]), range(20), on=make_processes(), grain=1
    ).result()
    assert len(registry.total()) == len(gate.marks) == 20


KEPT = []


def keep(registry):
    KEPT.append(registry.get())


def append_to_kept():
    KEPT[-1].append(1)


def test_changes_through_a_reference_from_an_earlier_task_count(make_pool):
    registry, submit = ThreadDataRegistry(list), launch.options(on=make_pool())
    submit(keep, registry).result()
    for size in (1, 2):
        submit(append_to_kept).result()
        assert registry.total() == [1] * size


def keep_a_part(registry):
    registry.add([[]])
    KEPT.append(registry.get()[0])


def test_changes_through_a_reference_to_a_part_count_by_the_time_of_retirement(make_pool):
    registry, pool = ThreadDataRegistry(list), make_pool()
    pool.submit(keep_a_part, registry).result()
    pool.submit(append_to_kept).result()
    pool.shutdown()
    assert registry.total() == [[1]]


def test_totals_survive_max_tasks_and_shutdown(make_pool):
    registry, pool = ThreadDataRegistry(Counter), make_pool(2, max_tasks_per_worker=5)
    count = partial(lambda r, n: r.add(Counter(n=n, none=0, debt=-1)), registry)
    parallel_for(count, range(23), on=pool, grain=1).result()
    expected = {"n": sum(range(23)), "none": 0, "debt": -23}
    assert dict(registry.total()) == expected
    pool.shutdown()
    until(lambda: list(registry.snapshot()) == ["retired"])
    assert dict(registry.get()) == expected


def test_totals_survive_an_idle_timeout(make_pool):
    registry = ThreadDataRegistry(int)
    registry.add(1)
    make_pool(idle_timeout=0.01).submit(registry.add, 2).result()
    until(lambda: registry.snapshot() == {threading.current_thread(): 3})


def test_a_crash_loses_only_the_unfinished_task(make_processes):
    registry, pool = ThreadDataRegistry(int), make_processes()

    def count(n):
        registry.add(1)
        if n == 150:
            os._exit(1)

    results = parallel_map(count, range(200), on=pool, return_exceptions=True).result()
    assert [type(result) for result in results if result] == [towline.WorkerCrashed]
    assert registry.total() == 199
    pool.shutdown()
    assert registry.snapshot() == {"retired": 199}


def test_a_task_that_fails_has_still_counted(pool):
    registry = ThreadDataRegistry(int)
    with pytest.raises(ZeroDivisionError):
        launch.options(on=pool)(lambda: registry.add(1) or 1 / 0).result()
    assert registry.total() == 1


def test_subtasks_and_threads_inside_a_worker_count(local_pool):
    registry = ThreadDataRegistry(list)

    def outer(n):
        parallel_for(registry.add, [[n]] * 5, grain=1).result()
        thread = threading.Thread(target=registry.add, args=([n],))
        thread.start()
        thread.join()
        if n % 2:
            registry.get()

    parallel_for(outer, range(10), on=local_pool).result()
    assert Counter(registry.total()) == dict.fromkeys(range(10), 6)


def test_a_workers_own_process_pool_counts(processes):
    registry = ThreadDataRegistry(int)

    def outer():
        with towline.ProcessPool(1) as inner:
            inner.submit(registry.add, 2).result()
            inner.submit(tallies.Holder.seen.add, 5).result()

    before = tallies.Holder.seen.total()
    launch.options(on=processes)(outer).result()
    assert (registry.total(), tallies.Holder.seen.total() - before) == (2, 5)


def test_without_a_fold_each_worker_loads_once_and_keeps_it(processes):
    passed = ThreadDataRegistry(lambda: (os.getpid(), os.urandom(8)), fold=False)
    for use in (tallies.use_model, lambda _: passed.get()):
        models = [processes.submit(use, n).result() for n in range(10)]
        assert len(set(models)) == len({pid for pid, _ in models})
    assert passed.snapshot() == tallies.model.snapshot() == {}


def watch(registry):
    registry.add(1)
    KEPT.append(weakref.ref(registry))


def is_gone():
    gc.collect()
    return KEPT[-1]() is None


def test_a_worker_lets_go_of_a_registry_once_the_parent_has(make_processes):
    registry, pool = ThreadDataRegistry(int), make_processes()
    pool.submit(watch, registry).result()
    assert not pool.submit(is_gone).result()
    del registry
    until(lambda: gc.collect() is None or pool.submit(is_gone).result())


def test_a_value_that_cannot_be_pickled_is_warned_of_and_fails_no_task(processes, caplog):
    registry, other = ThreadDataRegistry(list, name="locks"), ThreadDataRegistry(int)

    def work(_):
        registry.add([threading.Lock()])
        other.add(1)

    parallel_for(work, range(4), on=processes, grain=1).result()
    [warning] = [record.getMessage() for record in caplog.records]
    assert "locks" in warning and "fold=False" in warning
    assert other.total() == 4


def test_a_registry_made_by_a_task_cannot_be_returned(processes):
    with pytest.raises(towline.TowlineError, match=r"pass its total\(\)"):
        launch.options(on=processes)(ThreadDataRegistry, int).result()


@pytest.mark.parametrize("where", [[], ["--cluster"]])
def test_the_census_equals_a_serial_run_while_workers_retire_and_on_dask(tmp_path, where):
    if where:
        pytest.importorskip("distributed")
    for number in range(30):
        (tmp_path / f"m{number}.py").write_text("import os\ndef f(): return g()\n")
    (tmp_path / "broken.py").write_text("def")
    example = Path(__file__).parents[2] / "examples" / "code_census.py"
    command = [sys.executable, example, tmp_path, "--retire-every", "2", *where]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, check=True)
    figures = dict(line.split() for line in done.stdout.splitlines() if len(line.split()) == 2)
    assert [figures[name] for name in ("files", "lines", "calls", "skipped")] == [
        *("30", "60", "30", "1")
    ]
    assert "The totals equal the serial run's." in done.stdout


def test_a_registry_that_replaces_a_modules_own_starts_from_nothing(script, tmp_path):
    (tmp_path / "stats.py").write_text(
        "import towline\nseen = towline.ThreadDataRegistry(int)\ndef count(_):\n    seen.add(1)\n"
    )
    done = script("""
        import stats, towline

        with towline.profile():
            pass
        for _ in range(3):
            towline.parallel_for(stats.count, range(10), on="process").result()
            print(stats.seen.total())
            stats.seen = towline.ThreadDataRegistry(int)
    """)
    assert (done.stdout.split(), done.stderr) == (["10"] * 3, "")
