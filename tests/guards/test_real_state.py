"""The state of real libraries: a task elsewhere gives what a direct call gives.

Each place has one worker for all the cases, so the state of one case could leak into the next.
"""

import contextlib
import contextvars
from functools import partial
from pathlib import Path

import pytest
from support import cluster, state_cases, work
from support.state_cases import CASES

import towline
from towline.guards.context import libraries
from towline.guards.context.compatibility import is_older
from towline.guards.settings import of_process

# Before these versions, the library keeps the setting for the whole process.
PROCESS_WIDE_BEFORE = {"numpy.printoptions": "2.1", "scipy.special.errstate": "1.15"}


@pytest.fixture(scope="module")
def local_places():
    with towline.ThreadPool(1) as thread, towline.ProcessPool(1) as process:
        yield {
            "thread": (thread, partial(work.call, thread)),
            "process": (process, partial(work.call, process)),
            "nested": (process, partial(work.call, process, work.call, "process")),
        }


@pytest.fixture(scope="module")
def remote():
    with cluster.client(workers=1) as client, towline.DaskPool(client) as pool:
        with contextlib.suppress(ImportError):  # settings stay, so the worker needs its own
            client.run(state_cases.set_up_django)
        yield {"cluster": (pool, partial(work.call, pool))}


def label(case):
    return f"{case.name}-{CASES.index(case)}"


def listed(name, explanation):
    travels, _, stays = explanation.partition("Stays:")
    return f"\n  {name}: " in travels, f"\n  {name}: " in stays


def compare(case, places):
    if case.module.startswith(("django", "support.asgi")):
        pytest.importorskip("django")
        state_cases.set_up_django()
    module, reaches = pytest.importorskip(case.module), case.reaches
    version = PROCESS_WIDE_BEFORE.get(case.name)
    if version and is_older(case.module.partition(".")[0], version):
        reaches = state_cases.THIS_MACHINE
    probe, *args = case.probe()
    plain = probe(*args)
    with case.setting(module):
        direct = probe(*args)
        found = {place: call(probe, *args) for place, (_, call) in places.items()}
        told = {place: towline.explain(pool) for place, (pool, _) in places.items()}
    assert direct != plain
    for place, (_, call) in places.items():
        assert (found[place] == direct) == (place in reaches), (place, found[place], direct)
        if place == "thread" and case.name in of_process.active:
            assert "A thread shares the process's own settings" in told[place]
        else:
            assert listed(case.name, told[place])[place not in reaches], told[place]
            assert place not in reaches or not listed(case.name, told[place])[1]
        if place in reaches:
            assert call(probe, *args) == plain, f"it has outlasted its block, on {place}"


@pytest.mark.parametrize("case", CASES, ids=label)
def test_a_task_gives_what_a_direct_call_gives(case, local_places):
    contextvars.copy_context().run(compare, case, local_places)


@pytest.mark.parametrize("case", CASES, ids=label)
def test_so_does_one_on_a_cluster_unless_the_setting_is_the_whole_processs(case, remote):
    contextvars.copy_context().run(compare, case, remote)


def test_the_table_in_the_docs_is_that_of_the_cases():
    page = (Path(__file__).parents[2] / "docs" / "state.md").read_text(encoding="utf-8")
    assert state_cases.table() + "\n\n" in page


def test_every_built_in_carrier_has_a_case_and_can_be_kept_local():
    tested_apart = {"cuda.device", "cupy.settings", "django.apps", "flask.app_ctx", "reloads"}
    tested_apart.add("sentry.logging")
    assert libraries.names - {case.name for case in CASES} == tested_apart
    assert {
        case.name for case in CASES if case.reaches and "under its" not in case.what
    } <= libraries.names
    towline.explain()
    assert set(of_process.active) <= libraries.names
    assert {each.module for each in of_process.active.values()} <= {*libraries.with_settings}
