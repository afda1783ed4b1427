"""A stream's `report`, and its stages in a profile."""

import contextlib
import itertools
import json
import re

import pytest
from support import work
from support.sync import until

import towline
from towline import launch, stream
from towline.streams import stages
from towline.streams.report import Row, consumer_row, render

same = work.identity


def table(pipeline):
    """Each stage's cells, by column."""
    head, *lines = pipeline.report().partition("\n\n")[0].splitlines()
    columns = head.split()[2:]
    found = {}
    for line in lines:
        name, *cells = re.split(r"\s{2,}", line)
        figures = [int(re.sub(r"\D", "", cell)) for cell in cells[-len(columns) :]]
        found[name] = dict(zip(columns, figures, strict=True))
    return found


def verdict(pipeline):
    return pipeline.report().partition("\n\n")[2]


@contextlib.contextmanager
def being_read(pipeline, gate):
    with pipeline:
        reader = launch(lambda: list(itertools.islice(pipeline, 1)))
        yield pipeline
        gate.open()
        reader.result()


def until_blamed(pipeline, name):
    """Whatever is stuck has ever more of the time, so this does not depend on the machine."""
    until(lambda: f"The bottleneck is {name}" in verdict(pipeline))


def test_a_narrow_busy_stage_is_named_and_not_a_wide_idle_one(gate):
    pipeline = (
        stream(same, itertools.count(), concurrency=32, name="wide")
        .map(gate.hold, concurrency=1, name="narrow")
        .map(same, name="after")
    )
    with being_read(pipeline, gate):
        until_blamed(pipeline, "'narrow'")
        until(lambda: table(pipeline)["wide"]["blocked"] > 90)
        rows = table(pipeline)
        until(lambda: "raise its `concurrency` (now 1)" in verdict(pipeline))
    assert [*rows] == ["source", "wide", "narrow", "after", "consumer"]
    assert rows["narrow"]["busy"] > 50 and rows["after"]["starved"] == 100
    assert (rows["wide"]["slots"], rows["narrow"]["slots"]) == (32, 1)


def test_a_stage_that_fills_its_pool_is_told_to_have_more_workers(make_pool, gate):
    pipeline = stream(same, range(9)).map(gate.hold, on=make_pool(1), name="slow")
    with being_read(pipeline, gate):
        until_blamed(pipeline, "'slow'")
        until(lambda: "more workers (now 1)" in verdict(pipeline))


def test_a_stage_whose_pool_is_taken_shows_as_queued(pool_factory, gate):
    (pool := pool_factory("thread", 1)).submit(gate.hold)
    with being_read(stream(same, range(9), on=pool).batch(2), gate) as pipeline:
        until(lambda: table(pipeline)["identity"]["queued"] > 90)
        until(lambda: "a pool of its own" in verdict(pipeline))


@pytest.mark.parametrize("is_pipeline", [False, True])
def test_one_slow_item_is_put_down_to_the_order(gate, is_pipeline):
    pipeline = stream(lambda n: n or gate.hold(), range(99), concurrency=8, window=8)
    with being_read(pipeline.batch(1) if is_pipeline else pipeline, gate) as entered:
        until(lambda: "`ordered=False`" in verdict(entered))


def blocked_source(gate):
    yield gate.hold()


def test_a_slow_source_is_named(gate):
    with (
        stream(same, blocked_source(gate)).map(same) as first,
        launch.iter(blocked_source, gate).map(same) as second,
    ):
        for pipeline, name in (first, "source"), (second, "blocked_source"):
            until(lambda: table(pipeline)[name]["busy"] > 90)  # noqa: B023
        gate.open()


@pytest.mark.parametrize(
    "make",
    [
        lambda: stream(same, range(999)),
        lambda: stream(same, (sum(range(200_000)) for _ in range(999))),  # its window does not fill
        lambda: stream(same, range(999)).batch(2).unbatch(),
        lambda: launch.iter(range, 999),
    ],
)
def test_a_slow_consumer_is_named(make):
    with make() as pipeline:
        next(pipeline)
        until_blamed(pipeline, "the consumer")
        until(lambda: all(row["blocked"] > 80 for row in [*table(pipeline).values()][:-1]))
    assert table(pipeline)["consumer"]["items"] == 1


def test_items_and_errors_are_counted_and_the_report_stands_still_afterwards(pool):
    pipeline = stream(lambda n: 1 // n, range(101), on=pool, on_error="skip", name="invert")
    with pipeline.batch(10).unbatch() as entered:
        list(entered)
    counts = {name: (row["items"], row["errors"]) for name, row in table(entered).items()}
    assert counts == {
        "source": (101, 0),
        "invert": (100, 1),
        "batch": (10, 0),
        "unbatch": (100, 0),
        "consumer": (100, 0),
    }
    assert entered.report() == entered.report()
    with pytest.raises(RuntimeError, match="entered"):
        pipeline.report()


@pytest.mark.parametrize(
    ("cpus_used", "advice"),
    [(0.1, "to spare, so raise its `concurrency`"), (1, 'on="process"'), (3.9, "make it cheaper")],
)
def test_the_advice_for_threads_follows_the_cpus_in_use(cpus_used, advice, monkeypatch):
    monkeypatch.setattr(stages, "usable_cpus", lambda: 4)
    with stream(same, range(9), concurrency=2) as entered:
        list(entered)
        assert advice in entered._stages[0].advice(
            Row("busy", 1, busy=1.0, cpu=cpus_used), cpus_used
        )


def test_a_stage_that_holds_the_gil_is_named_and_not_the_one_that_it_slows():
    rows = [Row("compute", 9, busy=0.5, cpu=0.95), Row("write", 0, errors=9, busy=1.0)]
    assert "The bottleneck is 'compute'" in render(rows, 1.0, cpus_used=1.0)
    assert "The bottleneck is 'write'" in render(rows, 1.0, cpus_used=1.9)
    assert render(rows, 1.0, 1.0).endswith("Every item has failed in 'write'.")


def test_the_table():
    rows = [
        Row("source", 1200, blocked=2.0),
        Row("de\ncode", 1198, "process", 2, 2, busy=1.88, queued=0.04, advice="Add workers"),
        consumer_row(1198, 0.1),
    ]
    assert render(rows, 2.0, 2.0).splitlines() == [
        "stage       on       slots  items  errors  busy  queued  starved  blocked",
        "source                   1  1,200       0    0%      0%       0%     100%",
        "'de\\ncode'  process      2  1,198       2   94%      2%       4%       0%",
        "consumer                 1  1,198       0    5%      0%      95%       0%",
        "",
        "The bottleneck is 'de\\ncode': at its limit for 96% of 2 s.",
        "Add workers.",
    ]


def test_stages_show_by_name_in_a_profile_that_began_later(processes, tmp_path):
    pipeline = stream(lambda n: n, range(50)).map(lambda n: n, on=processes).map(same, name="last")
    with towline.profile() as found, pipeline as items:
        list(items)
    found.save(path := tmp_path / "trace.json")
    events = [
        each for each in json.loads(path.read_text())["traceEvents"] if each.get("cat") == "task"
    ]
    names = ["<lambda> #1", "<lambda> #2", "last"]
    assert sorted(each["name"] for each in events) == sorted(names * 50)
    assert [*table(pipeline)][1:4] == names
