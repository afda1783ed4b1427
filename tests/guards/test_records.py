"""`record_function`, `add_callback` and `profile`."""

import gc
import json
import os
import random
import threading
from collections import defaultdict
from contextvars import Context

import anyio
import pytest
from support.sync import until

import towline
from towline import add_callback, launch, parallel_for, profile, record_function
from towline.guards.profiler import records


def noting(write, **options):
    return add_callback(
        lambda r: write(f"+{r.kind} {r.name}"), lambda r: write(f"-{r.name}"), **options
    )


def step(name="step"):
    with record_function(name):
        pass


@pytest.mark.parametrize("local", [False, True])
def test_a_callback_hears_nested_records_until_it_is_removed(local):
    heard = []
    handle = noting(heard.append, local=local)
    with record_function("outer"):
        step()
        handle.remove()
        step("unheard")
    handle.remove()
    assert heard == ["+function outer", "+function step", "-step", "-outer"]


def test_a_decorator_covers_the_whole_call_of_plain_and_async_functions(run):
    heard = []

    @record_function("plain")
    def plain(n):
        return n and plain(n - 1)

    @record_function("async")
    async def main():
        await anyio.sleep(0)
        return plain(1)

    with noting(heard.append):
        assert run(main) == 0
    assert heard == ["+function async", *["+function plain"] * 2, "-plain", "-plain", "-async"]
    assert plain.__name__ == "plain"


def test_the_end_sees_the_same_record_with_its_times_and_error():
    seen = []
    with add_callback(seen.append, seen.append), pytest.raises(KeyError), record_function("x"):
        raise KeyError
    assert seen[0] is seen[1]
    assert seen[0].began <= seen[0].ended
    assert isinstance(seen[0].error, KeyError)


def test_a_local_callback_hears_no_other_context_and_a_global_one_does():
    near, far = [], []
    with noting(near.append, local=True), noting(far.append):
        Context().run(step)
    assert (near, far) == ([], ["+function step", "-step"])


@pytest.mark.parametrize("local", [False, True])
def test_every_task_is_a_record_and_towlines_own_work_is_not(local, pool, gate):
    async def work():
        await anyio.sleep(0)
        launch.options(name="child")(step).result()

    with noting(gate.mark, local=local):
        launch.options(on=pool, name="job")(work).result()
        parallel_for(int, [1], on=pool, name="loop").result()
    launch.options(on=pool)(step).result()
    assert gate.marks == [
        *["+task job", "+task child", "+function step", "-step", "-child", "-job"],
        *["+task loop", "-loop"],
    ]


def test_a_task_keeps_its_callbacks_after_the_caller_has_left_the_block(make_pool, make_gate):
    submit, blocker, journal = launch.options(on=make_pool(), name="t"), make_gate(), make_gate()
    submit(blocker.hold)
    with noting(journal.mark, local=True):
        task = submit(step)
    gc.collect()
    blocker.open()
    task.result()
    assert journal.marks == ["+task t", "+function step", "-step", "-t"]


def test_records_are_free_again_once_nothing_holds_a_callback(script):
    done = script("""
        import towline
        from towline.guards.profiler import records as record

        with towline.add_callback(id, sample=0.01) as rare:
            with towline.profile() as kept:
                print(record.ceiling)
            print(record.ceiling)
        print(record.ceiling)
    """)
    assert done.stdout.split() == ["1.0", "0.01", "0.0"]


@pytest.mark.parametrize("rates", [(0.01, 0.1), (0, 0.1, 1)])
def test_each_callback_is_sampled_at_its_own_rate_in_whole_pairs(rates):
    records._sampler.seed(1)
    state = random.getstate()
    heard = [([], []) for _ in rates]
    handles = [add_callback(a.append, b.append, r) for (a, b), r in zip(heard, rates, strict=True)]
    for _ in range(20_000):
        step()
    for handle in handles:
        handle.remove()
    assert [len(starts) / 20_000 for starts, _ in heard] == pytest.approx(rates, rel=0.35)
    assert all(starts == ends for starts, ends in heard)
    assert random.getstate() == state


@pytest.mark.parametrize("error", [ValueError, SystemExit])
def test_a_callback_that_raises_is_logged_and_breaks_nothing(error, pool, gate, caplog):
    def broken(_):
        raise error("broken hook")

    with add_callback(broken), add_callback(None, broken), noting(gate.mark):
        assert launch.options(on=pool, name="t")(abs, -1).result() == 1
    assert gate.marks == ["+task t", "-t"]
    logged = [record for record in caplog.records if record.name == "towline"]
    assert [type(each.exc_info[1]) for each in logged] == [error, error]


def test_what_a_callback_does_is_not_recorded():
    heard = []
    with add_callback(lambda r: step("inner") or heard.append(r.name)):
        step()
    assert heard == ["step"]


def test_a_callback_that_cannot_be_pickled_stays_behind_alone(processes, caplog):
    lock = threading.Lock()
    with add_callback(lambda _: lock, local=True), profile() as gathered:
        for _ in range(2):
            launch.options(on=processes)(step).result()
    assert "function" in gathered.table()
    [warning] = caplog.records
    assert "record callback" in warning.getMessage()


def test_a_decorated_function_of_the_script_is_recorded_in_a_worker(script):
    done = script("""
        import towline

        @towline.record_function("decode")
        def decode(x):
            return x

        towline.launch.options(on="process")(decode, 1).result()
        with towline.profile() as p:
            towline.parallel_for(decode, range(5), on="process").result()
        print(p.table())
    """)
    assert ["decode", "function", "5"] in [line.split()[:3] for line in done.stdout.splitlines()]


def saved(gathered, tmp_path):
    gathered.save(tmp_path / "trace.json")
    by_phase = defaultdict(list)
    for row in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]:
        by_phase[row["ph"]].append(row)
    return by_phase


def test_a_trace_has_threads_processes_and_an_arrow_for_each_launch(pool, tmp_path):
    def work():
        launch.options(name="child")(step).result()
        return os.getpid()

    with profile() as gathered, record_function("all"):
        pid = launch.options(on=pool, name="job")(work).result()
    step("afterwards")
    rows = saved(gathered, tmp_path)
    slices = {row["name"]: row for row in rows["X"]}
    assert slices.keys() == {"all", "job", "child", "step", "launch job", "launch child"}
    assert (slices["all"]["pid"], slices["step"]["pid"]) == (os.getpid(), pid)

    def point(row):
        return row["pid"], row["tid"], row["ts"]

    starts = {row["id"]: point(row) for row in rows["s"]}
    assert {(starts[row["id"]], point(row)) for row in rows["f"]} == {
        (point(slices[f"launch {name}"]), point(slices[name])) for name in ("job", "child")
    }
    assert point(slices["launch job"])[:2] == point(slices["all"])[:2]
    named = {(row["pid"], row["tid"]) for row in rows["M"] if row["name"] == "thread_name"}
    assert named == {point(row)[:2] for row in rows["X"]}


def test_records_that_overlap_on_one_thread_get_tracks_of_their_own(tmp_path):
    first, second = record_function("first"), record_function("second")
    with profile() as gathered:
        first.__enter__()
        step("nested")
        second.__enter__()
        first.__exit__(None, None, None)
        second.__exit__(None, None, None)
    tracks = {row["name"]: row["tid"] for row in saved(gathered, tmp_path)["X"]}
    assert tracks["first"] == tracks["nested"] != tracks["second"]


def test_a_profile_takes_in_failed_and_late_tasks_but_not_another_contexts(pool, gate, tmp_path):
    with profile() as gathered:
        launch.options(on=pool, name="bad")(divmod, 1, 0).exception()
        Context().run(launch.options(on=pool, name="foreign"), int).result()
        late = launch.options(on=pool, name="late")(gate.hold)
    gate.open()
    until(late.done)
    tasks = [row for row in saved(gathered, tmp_path)["X"] if row["cat"] == "task"]
    assert {row["name"]: row.get("args") for row in tasks} == {
        "bad": {"error": "ZeroDivisionError"},
        "late": None,
    }


def test_names_stay_text_and_an_empty_profile_is_valid(tmp_path):
    name = 'a"\n\x1b[2J\ud800'
    with profile() as outer:
        with profile() as empty:
            pass
        step(name)
        step(name)
    assert [row["name"] for row in saved(outer, tmp_path)["X"]] == [name, name]
    header, row = outer.table().splitlines()
    assert row.split()[:3] == [repr(name), "function", "2"]
    assert (saved(empty, tmp_path), empty.table().split()) == ({}, header.split())


def test_bad_input_is_refused():
    async def hook(_):
        pass

    for arguments in [(None, None), (1, None), (None, hook), (id, id, "1")]:
        with pytest.raises(TypeError):
            add_callback(*arguments)
    for sample in (-0.1, 2, float("nan")):
        with pytest.raises(ValueError, match="from 0 to 1"):
            add_callback(id, sample=sample)
    with pytest.raises(TypeError, match="needs a name"):
        record_function(step)
    with pytest.raises(TypeError, match="generator"):
        record_function("x")(lambda: (yield))
    with towline.profile() as running, pytest.raises(RuntimeError, match="already running"):
        running.__enter__()
