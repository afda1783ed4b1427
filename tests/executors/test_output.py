"""What tasks in other processes print, and what they log with loguru."""

import contextlib
import io
import logging
import sys
import threading

import pytest
from support import work
from support.sync import PATIENCE

import towline


def chatter(_=None):
    print("one", end=" ")
    print("two", file=sys.stderr)
    sys.stdout.writelines(["three\n", "né"])
    sys.stdout.buffer.write(b" four")
    print(" no newline", end="")


def test_output_arrives_in_order_before_the_task_is_done(pool):
    buffer = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    with contextlib.redirect_stdout(buffer), contextlib.redirect_stderr(buffer):
        work.call(pool, chatter)
    assert buffer.buffer.getvalue().decode() == "one two\nthree\nné four no newline"


def test_capsys_has_it(processes, capsys):
    work.call(processes, chatter)
    assert capsys.readouterr() == ("one three\nné four no newline", "two\n")


def test_it_goes_to_the_stream_of_the_launch(make_processes, gate):
    pool, buffers, tasks = make_processes(), [io.StringIO() for _ in range(3)], []
    pool.submit(gate.hold)
    for number, buffer in enumerate(buffers):
        with contextlib.redirect_stdout(buffer):
            tasks.append(towline.parallel_for(print, [number] * 2, on=pool, grain=1))
    gate.open()
    for task in tasks:
        task.result(PATIENCE)
    assert [buffer.getvalue() for buffer in buffers] == ["0\n0\n", "1\n1\n", "2\n2\n"]


def test_lines_of_concurrent_workers_are_whole_and_none_is_lost(processes):
    with contextlib.redirect_stdout(io.StringIO()) as buffer:
        towline.parallel_for(lambda n: print("line", n), range(3000), on=processes).result()
    assert sorted(buffer.getvalue().splitlines()) == sorted(f"line {n}" for n in range(3000))


def test_lines_before_a_crash_and_from_a_tasks_own_thread_arrive(make_processes):
    def job():
        thread = threading.Thread(target=print, args=("thread",))
        thread.start()
        thread.join()
        work.die()

    with contextlib.redirect_stdout(io.StringIO()) as buffer, pytest.raises(towline.WorkerCrashed):
        work.call(make_processes(), job)
    assert buffer.getvalue() == "thread\n"


def test_a_stream_that_has_been_closed_since_loses_nothing(processes, gate, capsys):
    with io.StringIO() as buffer, contextlib.redirect_stdout(buffer):
        task = processes.submit(lambda: print(gate.hold()))
    gate.open()
    task.result(PATIENCE)
    assert capsys.readouterr().out == "held\n"


def test_only_a_replaced_stream_is_sent_and_a_task_can_capture_its_own(script):
    done = script("""
        import contextlib, io, sys, towline

        def job():
            with contextlib.redirect_stdout(io.StringIO()) as own:
                print("own")
            print("out", own.getvalue().strip())
            print("err", file=sys.stderr)

        with towline.ProcessPool(1) as pool:
            with contextlib.redirect_stdout(io.StringIO()) as buffer:
                pool.submit(job).result()
            with contextlib.redirect_stdout(None):
                pool.submit(job).result()
            pool.submit(job).result()
        assert buffer.getvalue() == "out own\\n"
    """)
    assert (done.stdout, done.stderr) == ("out own\n", "err\n" * 3)


def test_no_task_and_no_encoding_loses_later_output(make_processes):
    pool, buffer = make_processes(), io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    with contextlib.redirect_stdout(buffer):
        work.call(pool, lambda: setattr(sys, "stdout", io.StringIO()))
        work.call(pool, print, "né")
    assert buffer.buffer.getvalue() == b"n\\xe9\n"


def test_a_level_has_the_name_that_the_application_gave_it(processes, caplog):
    logging.addLevelName(37, "NOTICE")
    work.call(processes, lambda: logging.getLogger("app").log(37, "x"))
    assert [record.levelname for record in caplog.records] == ["NOTICE"]


@pytest.fixture
def logger():
    return pytest.importorskip("loguru").logger


@pytest.fixture
def sink(logger):
    messages = []
    handler = logger.add(messages.append, level="INFO", format="{level} {message} {extra}")
    yield messages
    logger.remove(handler)


def test_a_loguru_record_reaches_the_sink_as_from_a_direct_call(pool, logger, sink):
    bound = logger.bind(part="p1")

    def job():
        logger.debug("too low")
        bound.info("has {}", "arguments", count=2)
        logger.opt(colors=True).log(25, "<red>red</red>")
        try:
            work.fail(work.TwoArgumentError, 7, "no")
        except Exception:
            logger.exception("failed")

    def seen():
        keys = "name", "function", "line"
        found = [(m.splitlines()[0], *(m.record[key] for key in keys)) for m in sink]
        assert sink[-1].record["exception"].value.code == 7 and "in fail" in sink[-1]
        sink.clear()
        return found

    with logger.contextualize(job="j7"):
        job()
        direct = seen()
        work.call(pool, job)
    assert seen() == direct and len(direct) == 3 and "'job': 'j7'" in direct[0][0]


def test_a_traceback_is_the_workers_even_if_its_error_cannot_be_pickled(processes, logger, sink):
    def job():
        own = []
        handler = logger.add(lambda message: own.append(message.record["message"]))
        with logger.catch(message="caught"):
            work.fail(work.WontPickleError, "stuck")
        logger.remove(handler)
        return own

    other = logger.add(lambda message: None)
    assert work.call(processes, job) == ["caught"]
    logger.remove(other)
    (text,) = sink
    assert "WontPickleError: stuck" in text and "in fail" in text and "tblib" not in text


def test_loguru_set_up_by_an_import_writes_each_line_once_under_the_callers_settings(
    script, tmp_path, logger
):
    (tmp_path / "app.py").write_text(
        "import sys, threading\n"
        "from loguru import logger\n"
        "logger.remove()\n"
        "for sink in sys.stdout, 'shared.log':\n"
        "    logger.add(sink, format='{level} {message} {extra[n]}')\n"
        "def job(text): logger.bind(lock=threading.Lock()).log('NOTICE', text)\n"
        "def own(): logger.add('own.log', format='{message}')\n"
    )
    done = script("""
        import app, itertools, towline
        from loguru import logger

        count = itertools.count()
        logger.level("NOTICE", no=22)
        logger.configure(patcher=lambda record: record["extra"].update(n=next(count)))
        with towline.ProcessPool(1, initializer=app.own) as pool:
            pool.submit(app.job, "once").result()
            logger.disable("app")
            pool.submit(app.job, "disabled").result()
            pool.submit(lambda: logger.info("script")).result()
    """)
    shared, own = [(tmp_path / name).read_text() for name in ("shared.log", "own.log")]
    assert (done.stdout, done.stderr, own) == (shared, "", "once\nscript\n")
    assert shared == "NOTICE once 0\nINFO script 1\n"
