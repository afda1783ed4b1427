"""A worker that has a module which the application has reloaded is replaced."""

import importlib
import itertools
import os
import sys

import pytest
from support import work
from support.sync import PATIENCE

import towline
from towline.executors.remote.payload import LARGE

_numbers = itertools.count()


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """`edit(answer)` writes the module `edit.name`, whose `outer()` gives that answer."""

    def write(answer):
        path = tmp_path / f"{write.name}.py"
        path.write_text(f"def inner(): return {answer}\ndef outer(*_): return inner()\n")
        os.utime(path, (answer, answer))  # or Python would trust its compiled file
        importlib.invalidate_caches()

    write.name = f"edited_{next(_numbers)}"
    monkeypatch.syspath_prepend(tmp_path)
    write(1)
    yield write
    sys.modules.pop(write.name, None)


def import_again(module):
    del sys.modules[module.__name__]
    return importlib.import_module(module.__name__)


@pytest.mark.parametrize("reload", [importlib.reload, import_again])
def test_tasks_run_the_new_code_and_the_initializer_runs_again(make_processes, edit, gate, reload):
    module = importlib.import_module(edit.name)
    pool = make_processes(initializer=gate.mark)
    assert work.call(pool, module.outer) == 1
    for answer in 2, 3:
        edit(answer)
        module = reload(module)
        assert [work.call(pool, module.outer) for _ in range(2)] == [answer] * 2
    assert len(gate.marks) == 3


def test_a_worker_without_the_module_is_kept(make_processes, edit):
    module, pool = importlib.import_module(edit.name), make_processes()
    pid = work.call(pool, os.getpid)
    edit(2)
    importlib.reload(module)
    assert (work.call(pool, module.outer), work.call(pool, os.getpid)) == (2, pid)


def test_no_task_is_lost_repeated_or_reordered(make_processes, edit, make_gate):
    module, hold, journal = importlib.import_module(edit.name), make_gate(), make_gate()
    go = towline.launch.options(on=make_processes())

    def job(number, outer, padding=None):
        return journal.mark(number), outer()

    for _ in range(50):  # short calls are then sent ahead
        go(module.outer).result()
    tasks = [go(hold.hold), *(go(job, n, module.outer) for n in range(20))]
    hold.reached()
    edit(2)
    importlib.reload(module)
    tasks += [go(job, 20, module.outer, bytes(LARGE))]
    tasks += [go(job, n, module.outer) for n in range(21, 60)]
    hold.open()
    assert [task.result(PATIENCE) for task in tasks[1:]] == [(n, 1 + (n >= 20)) for n in range(60)]
    assert journal.marks == [*map(str, range(60))]


def test_every_worker_of_a_loop_has_the_new_code(make_processes, edit, gate):
    module, pool = importlib.import_module(edit.name), make_processes(2)
    for task in [pool.submit(lambda f: f(gate.meet(2)), module.outer) for _ in range(2)]:
        task.result(PATIENCE)
    edit(2)
    importlib.reload(module)
    assert set(towline.parallel_map(module.outer, range(500), on=pool).result(PATIENCE)) == {2}
