"""Log records, warnings and spans of process workers, and their share of the cores."""

import contextvars
import logging
import os
import sys
import threading
import warnings
from functools import partial

import pytest
from support import work
from support.sync import PATIENCE

import towline
from towline import launch, parallel_map
from towline.executors.process.policy import thread_limits
from towline.guards.context import back_channel

log = logging.getLogger("home.test")


def say(level, *args, **kwargs):
    logging.getLogger("home.test").log(level, *args, **kwargs)


def test_a_record_is_handled_under_its_tasks_context_before_the_task_is_done(processes, caplog):
    def stamp(record):
        record.seen = work.request.get(), towline.debug_info().get("request")
        return True

    log.addFilter(stamp)
    try:
        tasks = []
        for name in "abcdef":
            with work.bound(work.request, name), towline.DebugInfoGuard(request=name):
                tasks.append(launch.options(on=processes)(say, logging.ERROR, "is %s", name))
        for task in tasks:
            task.result(PATIENCE)
    finally:
        log.removeFilter(stamp)
    found = sorted((r.getMessage(), r.msg, r.seen, r.funcName) for r in caplog.records)
    assert found == [(f"is {name}", "is %s", (name, name), "say") for name in "abcdef"]
    assert os.getpid() not in {record.process for record in caplog.records}


def test_a_task_has_the_log_levels_of_its_call(processes, caplog):
    def job():
        say(logging.DEBUG, "detail")
        return logging.getLogger("home.test").isEnabledFor(logging.DEBUG)

    assert not work.call(processes, job)
    with caplog.at_level(logging.DEBUG, "home"):
        assert work.call(processes, job)
        logging.disable(logging.INFO)
        assert not work.call(processes, job)
        logging.disable(logging.NOTSET)
    assert not work.call(processes, job)
    assert caplog.messages == ["detail"]


def test_a_workers_own_disable_lasts_until_the_callers_changes(make_processes):
    pool = make_processes()
    is_enabled = partial(work.call, pool, log.isEnabledFor, logging.ERROR)
    work.call(pool, logging.disable)
    assert not is_enabled()
    logging.disable(logging.DEBUG)
    try:
        assert is_enabled()
    finally:
        logging.disable(logging.NOTSET)
    assert is_enabled()


def test_a_record_arrives_with_its_error_and_whatever_cannot_travel_as_text(processes, caplog):
    def job():
        extra = {"ids": [1, 2], "lock": threading.Lock(), "odd": work.WontUnpickle()}
        for error in (work.TwoArgumentError(7, "no"), work.WontPickleError("stuck")):
            try:
                raise error
            except Exception:
                say(logging.ERROR, "held %s", extra["lock"], exc_info=True, extra=extra)

    work.call(processes, job)
    first, second = caplog.records
    assert first.getMessage().startswith("held <unlocked")
    assert (first.ids, first.exc_info[1].code) == ([1, 2], 7)
    assert "lock" in first.lock and "WontUnpickle" in first.odd
    assert "WontPickleError: stuck" in second.exc_text
    assert caplog.text.count("raise error") == 2


def test_no_record_is_lost_to_a_kill_a_retirement_or_a_tasks_own_thread(make_processes, caplog):
    def job(number):
        import atexit

        atexit.register(say, logging.ERROR, f"exit {number}")
        thread = threading.Thread(target=say, args=(logging.ERROR, f"thread {number}"))
        thread.start()
        thread.join()
        if number:
            work.die()

    pool = make_processes(max_tasks_per_worker=1, initializer=say, initargs=(logging.ERROR, "up"))
    work.call(pool, job, 0)
    with pytest.raises(towline.WorkerCrashed):
        work.call(pool, job, 1)
    assert "thread 1" in caplog.messages
    pool.shutdown()
    assert [m for m in caplog.messages if m != "up"] == ["thread 0", "exit 0", "thread 1"]
    assert caplog.messages[0] == "up"


def test_logging_that_an_import_sets_up_in_both_processes_writes_each_line_once(script, tmp_path):
    (tmp_path / "app.py").write_text(
        "import logging\n"
        "logging.basicConfig(level=logging.INFO, format='%(message)s')\n"
        "log = logging.getLogger('app')\n"
        "log.addHandler(logging.FileHandler('shared.log'))\n"
        "def job(): log.info('once')\n"
        "def own(): log.addHandler(logging.FileHandler('own.log'))\n"
    )
    done = script("""
        import app, towline

        with towline.ProcessPool(1, initializer=app.own) as pool:
            pool.submit(app.job).result()
    """)
    files = [(tmp_path / name).read_text() for name in ("shared.log", "own.log")]
    assert [done.stderr, *files] == ["once\n"] * 3


def test_a_caller_that_set_up_nothing_leaves_logging_to_the_worker(script):
    done = script("""
        import functools, logging, towline

        with towline.ProcessPool(1) as pool:
            pool.submit(lambda: logging.getLogger("a").warning("last resort")).result()
            pool.submit(logging.basicConfig, level="INFO", format="own %(message)s").result()
            pool.submit(logging.info, "line").result()
    """)
    assert done.stderr == "last resort\nown line\n"


def test_the_applications_record_factory_sees_the_tasks_context(processes, caplog):
    def factory(*args, **kwargs):
        record = logging.LogRecord(*args, **kwargs)
        record.request = work.request.get()
        return record

    logging.setLogRecordFactory(factory)
    try:
        with work.bound(work.request, "r1"):
            work.call(processes, say, logging.ERROR, "x")
    finally:
        logging.setLogRecordFactory(logging.LogRecord)
    assert [record.request for record in caplog.records] == ["r1"]


def test_a_tasks_own_channel_covers_one_context_and_leaves_the_rest_alone(processes, caplog):
    def job():
        channel, context = back_channel.current(), contextvars.Context()
        back_channel.connect_task(context, channel)
        back_channel.connect(None)
        try:
            context.run(say, logging.INFO, "the task's")
            say(logging.INFO, "the host's")
        finally:
            back_channel.connect(channel)

    with caplog.at_level(logging.INFO):
        work.call(processes, job)
    assert caplog.messages == ["the task's"]


def test_a_worker_imports_no_library_for_the_callers_settings(make_processes):
    pytest.importorskip("opentelemetry.trace")
    np = pytest.importorskip("numpy")
    with warnings.catch_warnings():
        warnings.simplefilter("error", np.exceptions.ComplexWarning)
        loaded = work.call(make_processes(), eval, "list(__import__('sys').modules)")
    assert not {"logging", "numpy", "opentelemetry"} & set(loaded)


class Odd(UserWarning):
    pass


def warn(_=None):
    warnings.warn("careful", Odd, stacklevel=1)


def test_a_warning_is_shown_here_as_its_own_category(processes):
    with pytest.warns(Odd, match="careful") as caught:
        parallel_map(warn, range(5), on=processes).result(PATIENCE)
    assert [w.filename for w in caught] == [__file__] * 5


@pytest.mark.parametrize("rule", [{"category": Odd}, {"message": "CARE"}, {"module": __name__}])
def test_a_filter_of_error_raises_in_the_task_and_only_while_it_is_set(processes, rule):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        work.call(processes, warn)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", **rule)
            with pytest.raises(Odd):
                work.call(processes, warn)
        work.call(processes, warn)
    assert caught == []


def test_a_warning_that_is_due_once_is_shown_once_for_all_workers(processes, make_gate):
    for _ in range(2):
        gate = make_gate()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            tasks = [processes.submit(lambda g: warn(g.meet(2)), gate) for _ in range(2)]
            assert [task.result(PATIENCE) for task in tasks] == [None, None]
        assert len(caught) == 1


def test_a_task_can_catch_its_own_warnings(processes):
    def job():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warn()
        return len(caught)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert work.call(processes, job) == 1


def test_an_import_that_the_caller_is_past_does_not_warn_again(processes, tmp_path, monkeypatch):
    source = "import warnings\nwarnings.warn('old')\nwarnings.simplefilter('ignore')\n"
    (tmp_path / "noisy.py").write_text(source + "def job(): warnings.warn('new')")
    monkeypatch.syspath_prepend(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        job = __import__("noisy").job
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="new"):
            work.call(processes, job)


def test_spans_reach_the_parents_exporter_whole_and_under_its_sampler(script):
    pytest.importorskip("opentelemetry.sdk")
    done = script("""
        import towline
        from opentelemetry import trace
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider, export, sampling
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        class NotNoise(sampling.StaticSampler):
            def should_sample(self, context, trace_id, name, *rest):
                inner = sampling.ALWAYS_OFF if name == "noise" else sampling.ALWAYS_ON
                return inner.should_sample(context, trace_id, name, *rest)

        def job():
            from opentelemetry import trace

            tracer = trace.get_tracer("lib", "1.0")
            tracer.start_span("noise").end()
            with tracer.start_as_current_span("outer", attributes={"n": 1}) as span:
                try:
                    with tracer.start_as_current_span("inner"):
                        raise ValueError
                except ValueError:
                    return span.is_recording()

        exporter = InMemorySpanExporter()
        provider = TracerProvider(NotNoise(None), Resource({"service.name": "app"}))
        provider.add_span_processor(export.SimpleSpanProcessor(exporter))
        with towline.ProcessPool(1, max_tasks_per_worker=2) as pool:
            assert not pool.submit(job).result()
            trace.set_tracer_provider(provider)
            with trace.get_tracer("app").start_as_current_span("request"):
                assert pool.submit(job).result()
        inner, outer, request = exporter.get_finished_spans()
        assert inner.parent.span_id == outer.context.span_id
        assert outer.parent.span_id == request.context.span_id
        assert inner.context.trace_id == request.context.trace_id
        assert outer.start_time < inner.start_time < inner.end_time < outer.end_time
        print(dict(outer.attributes), outer.resource.attributes["service.name"])
        print(inner.status.status_code.name, inner.events[0].name, inner.instrumentation_scope.name)
    """)
    assert (done.stdout, done.stderr) == ("{'n': 1} app\nERROR exception lib\n", "")


def test_the_share_of_the_cores_yields_to_what_the_user_has_set():
    assert set(thread_limits({}, 16, 5).values()) == {"3"}
    assert set(thread_limits({}, 2, 8).values()) == {"1"}
    assert thread_limits({"OMP_NUM_THREADS": "7"}, 16, 4) == {}
    assert "MKL_NUM_THREADS" not in thread_limits({"MKL_NUM_THREADS": "7"}, 16, 4)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_blas_and_torch_keep_to_a_workers_share(make_processes, monkeypatch):
    pytest.importorskip("torch")

    def job():
        import numpy as np
        import torch

        before = len(os.listdir("/proc/self/task"))
        np.ones((300, 300)) @ np.ones((300, 300))
        return torch.get_num_threads(), before, len(os.listdir("/proc/self/task"))

    for name in thread_limits({}, 1, 1):
        monkeypatch.delenv(name, raising=False)
    assert work.call(make_processes(os.cpu_count()), job) == (1, 1, 1)
    pool = make_processes(os.cpu_count(), env={"OMP_NUM_THREADS": "3"})
    assert work.call(pool, os.getenv, "OMP_NUM_THREADS") == "3"
