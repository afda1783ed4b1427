"""Events from a worker process: their order, their context, and what waits for them."""

import os
import threading
from contextvars import ContextVar

import pytest
from support.sync import until

import towline
from towline import launch
from towline.guards.context import back_channel

request = ContextVar("request", default=None)
towline.keep_local(request)
HEARD = []


@pytest.fixture(autouse=True)
def forget():
    HEARD.clear()


def hear(what):
    HEARD.append(what)


def hear_context():
    HEARD.append((request.get(), threading.current_thread().name))


def hold(gate):
    gate.hold()


def post_all(values):
    for value in values:
        back_channel.current().post(hear, value, now=value % 7 == 0)


def test_events_run_in_order_and_before_their_task_is_done(make_processes):
    submit = launch.options(on=make_processes())
    tasks = [submit(post_all, range(n * 10, n * 10 + 10)) for n in range(50)]
    for number, task in enumerate(tasks, 1):
        task.result()
        assert len(HEARD) >= 10 * number
    assert list(range(500)) == HEARD


def test_an_event_runs_under_its_tasks_context_on_a_background_thread(processes):
    token = request.set("r1")
    task = launch.options(on=processes)(lambda: back_channel.current().post(hear_context))
    request.reset(token)
    task.result()
    assert HEARD == [("r1", "towline-background")]


@pytest.mark.parametrize("ending", [int, lambda: [1], lambda: 1 / 0, lambda: os._exit(1)])
def test_a_slow_event_holds_back_its_task_however_that_ends(ending, make_processes, gate):
    submit = launch.options(on=make_processes())

    def work():
        back_channel.current().post(hold, gate, now=True)
        return ending()

    task = submit(work)
    gate.reached()
    submit(gate.mark)
    gate.reached(2)  # the next task has begun, so the first one has ended
    assert not task.done()
    gate.open()
    assert isinstance(task.exception(), ZeroDivisionError | towline.WorkerCrashed | None)


def test_an_urgent_event_arrives_while_its_task_runs(processes, gate):
    task = launch.options(on=processes)(lambda: post_all([1, 7]) or gate.hold())
    until(lambda: HEARD == [1, 7])
    gate.open()
    task.result()


def test_an_event_that_fails_is_logged_and_stops_nothing(processes, caplog):
    def work():
        back_channel.current().post(divmod, 1, 0)
        with pytest.raises(TypeError):
            back_channel.current().post(hear, threading.Lock())
        back_channel.current().post(hear, "next")
        return 5

    assert launch.options(on=processes)(work).result() == 5
    assert HEARD == ["next"]
    assert "ZeroDivisionError" in caplog.text


def test_a_done_callback_can_wait_for_the_same_worker(make_processes, gate):
    submit = launch.options(on=make_processes())
    task = submit(lambda: gate.hold() and post_all([1]))
    task.add_done_callback(lambda _: hear(submit(post_all, [2]).result()))
    gate.open()
    until(lambda: HEARD == [1, 2, None])


def watch_exit():
    back_channel.sender().on_exit(lambda sender: hear("left"))


def start_collecting():
    back_channel.current().post(watch_exit)
    back_channel.current().add_collector(
        lambda retiring: back_channel.current().post(hear, retiring)
    )


@pytest.mark.parametrize("max_tasks", [None, 2])
def test_collectors_run_after_each_task_and_at_retirement(max_tasks, make_processes):
    pool = make_processes(max_tasks_per_worker=max_tasks)
    pool.submit(start_collecting).result()
    pool.submit(int).result()
    pool.shutdown()
    assert HEARD == [False, False, True, "left"]


def test_the_parent_learns_of_a_death(make_processes):
    pool = make_processes()
    pool.submit(start_collecting).result()
    assert isinstance(pool.submit(os._exit, 1).exception(), towline.WorkerCrashed)
    until(lambda: HEARD == [False, "left"])


def fork_and_ask():
    if (child := os.fork()) == 0:
        os._exit(bool(back_channel.current()))
    return bool(back_channel.current()), os.waitpid(child, 0)[1]


def test_only_a_worker_can_post(processes):
    assert launch.options(on=processes)(fork_and_ask).result() == (True, 0)
    assert back_channel.current() is None
