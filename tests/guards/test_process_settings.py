"""Settings of the whole process: when a worker follows the application's, and when it does not."""

import csv
import os
import pickle
import threading
from unittest import mock

import pytest
from support import work
from support.state_cases import changed
from support.sync import PATIENCE

import towline
from towline.executors.process.channel import Channel
from towline.executors.process.protocol import RUN, SETTINGS


def region(_=None):
    return os.getenv("REGION")


def test_a_variable_that_is_set_changed_or_deleted_later_reaches_the_next_task(
    make_processes, monkeypatch
):
    monkeypatch.setenv("REGION", "at the start")
    pool = make_processes()
    assert work.call(pool, region) == "at the start"
    for value in "eu", "", "né\udcff=\n":
        monkeypatch.setenv("REGION", value)
        assert work.call(pool, region) == value
    monkeypatch.delenv("REGION")
    assert work.call(pool, region) is None


def test_a_queued_task_has_the_settings_of_its_launch(make_processes, gate):
    go = towline.launch.options(on=make_processes())
    go(gate.hold)
    tasks = []
    for value in "aba":
        with mock.patch.dict(os.environ, REGION=value):
            tasks.append(go(region))
        tasks.append(go(region))
    gate.open()
    assert [task.result(PATIENCE) for task in tasks] == ["a", None, "b", None, "a", None]


def run_graph(pool):
    graph = towline.TaskGraph()
    node = None
    for _ in range(3):
        node = graph.options(on=pool)(lambda earlier: [*(earlier or []), region()], node)
    return graph.run(node).result


LATE = {
    "loop": lambda pool: towline.parallel_map(region, range(3), on=pool, grain=1).result,
    "map": lambda pool: pool.map(region, range(3), buffersize=1).__iter__,
    "graph": run_graph,
}


@pytest.mark.parametrize("start", LATE.values(), ids=list(LATE))
def test_so_have_calls_that_are_sent_after_the_block_has_ended(make_processes, gate, start):
    pool = make_processes()
    pool.submit(gate.hold)
    with mock.patch.dict(os.environ, REGION="eu"):
        results = start(pool)
    gate.open()
    assert list(results()) == ["eu"] * 3


def test_limits_devices_and_the_pools_own_variables_are_never_sent(make_processes, monkeypatch):
    names = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "REGION"

    def read():
        return [*map(os.getenv, names)]

    pool = make_processes(env={"REGION": "the pool's"})
    before = work.call(pool, read)
    for name in names:
        monkeypatch.setenv(name, "77")
    assert work.call(pool, read) == before
    for name in names:
        monkeypatch.delenv(name)
    assert work.call(pool, read) == before and before[-1] == "the pool's"


def test_keep_local_leaves_a_worker_the_environment_that_it_started_with(script):
    done = script("""
        import os, towline

        os.environ["REGION"] = "first"
        with towline.ProcessPool(1) as pool:
            pool.submit(int).result()
            towline.keep_local("environ")
            os.environ["REGION"] = "second"
            print(pool.submit(os.getenv, "REGION").result())
            print("environ: keep_local" in towline.explain(pool).partition("Stays:")[2])
    """)
    assert done.stdout == "first\nTrue\n"


@pytest.mark.parametrize("by", ["initializer", "task"])
def test_what_a_worker_has_set_lasts_until_the_callers_own_value_changes(make_processes, by):
    def set_own():
        import csv

        csv.field_size_limit(11)
        os.environ["REGION"] = "the worker's"

    def read():
        return __import__("csv").field_size_limit(), region()

    with changed(csv.field_size_limit, csv.field_size_limit, 22):
        pool = make_processes(initializer=set_own if by == "initializer" else None)
        work.call(pool, set_own if by == "task" else int)
        with mock.patch.dict(os.environ, UNRELATED="1"):
            assert work.call(pool, read) == (11, "the worker's")
        csv.field_size_limit(33)
        assert work.call(pool, read) == (33, "the worker's")
        with mock.patch.dict(os.environ, REGION="eu"):
            assert work.call(pool, read) == (33, "eu")
        assert work.call(pool, read) == (33, None)


def test_a_replacement_agrees_with_the_worker_before_it(make_processes, monkeypatch):
    def set_own():
        __import__("csv").field_size_limit(11)
        os.environ.update(SEEN=str(region()), REGION="the worker's", OWN="kept")

    def read():
        return __import__("csv").field_size_limit(), region(), os.getenv("OWN")

    pool = make_processes(initializer=set_own, max_tasks_per_worker=2)
    assert work.call(pool, read) == (11, "the worker's", "kept")
    monkeypatch.setenv("REGION", "eu")
    with changed(csv.field_size_limit, csv.field_size_limit, 22):
        assert [work.call(pool, read) for _ in range(3)] == [(22, "eu", "kept")] * 3
        assert work.call(pool, os.getenv, "SEEN") == "eu"


def test_merely_importing_a_library_later_leaves_what_an_initializer_has_set(script):
    pytest.importorskip("pandas")
    done = script("""
        import towline

        def set_own():
            __import__("pandas").set_option("display.precision", 2, "display.width", 9)

        def read():
            display = __import__("pandas").options.display
            return display.precision, display.width

        with towline.ProcessPool(1, initializer=set_own) as pool:
            print(*pool.submit(read).result())
            __import__("pandas").set_option("display.width", 50)
            print(*pool.submit(read).result())
    """)
    assert done.stdout == "2 9\n2 50\n"


def test_settings_reach_a_task_that_has_only_a_function_of_their_module(script):
    done = script("""
        import os, socket, tempfile, towline
        from csv import field_size_limit

        field_size_limit(7), socket.setdefaulttimeout(8)
        with towline.ProcessPool(1) as pool:
            print(*[pool.submit(f).result() for f in (field_size_limit, socket.getdefaulttimeout)])
            for os.environ["TMPDIR"] in os.getcwd(), os.path.dirname(os.getcwd()):
                tempfile.tempdir = None  # or a direct call too would give the first folder it used
                print(pool.submit(tempfile.gettempdir).result() == os.environ["TMPDIR"])
    """)
    assert done.stdout == "7 8.0\nTrue\nTrue\n"


def test_torchs_compiler_options_travel_with_no_warning(script):
    pytest.importorskip("torch", minversion="2.13")
    done = script("""
        import torch, towline

        def read():
            import torch._inductor.config

            return torch._inductor.config.deterministic

        torch.use_deterministic_algorithms(True)
        print(towline.launch.options(on="process")(read).result(), "_hash" in towline.explain())
    """)
    assert (done.stdout, done.stderr) == ("True False\n", "")


def test_keep_local_takes_what_a_warning_names(script):
    pytest.importorskip("flask"), pytest.importorskip("asgiref")
    done = script("""
        import contextvars, threading, flask, towline
        from support import asgi_locals

        asgi_locals.request.user = threading.Lock()
        contextvars.ContextVar("nobody's").set(1)
        for each in asgi_locals.request, "nobody's", "flask.app_ctx", "flask.request_ctx":
            towline.keep_local(each)
        with flask.Flask("shop").test_request_context():
            towline.launch.options(on="process")(int).result()
    """)
    assert done.stderr == ""


def test_sentry_reports_a_workers_log_record_once(script, tmp_path):
    pytest.importorskip("sentry_sdk")
    (tmp_path / "app.py").write_text(
        "import logging, sentry_sdk\n"
        "from sentry_sdk.integrations.logging import LoggingIntegration as Logs\n"
        "class Shown(sentry_sdk.transport.Transport):\n"
        "    def capture_envelope(self, envelope): print('event', flush=True)\n"
        "only = dict(default_integrations=False, integrations=[Logs(event_level=40)])\n"
        "sentry_sdk.init('http://key@127.0.0.1/1', transport=Shown, **only)\n"
        "def job(): logging.getLogger('app').error('failed')\n"
    )
    done = script("import app, towline; towline.launch.options(on='process')(app.job).result()")
    assert done.stdout == "event\n"


def test_an_import_in_the_worker_does_not_undo_what_the_caller_has_set_since(script, tmp_path):
    (tmp_path / "app.py").write_text(
        "import csv, os\ncsv.field_size_limit(5)\nos.environ['REGION'] = 'at import'\n"
        "def read(): return csv.field_size_limit(), os.environ['REGION']\n"
    )
    done = script("""
        import csv, os, app, towline

        csv.field_size_limit(6)
        os.environ["REGION"] = "later"
        print(*towline.launch.options(on="process")(app.read).result())
    """)
    assert done.stdout == "6 later\n"


def test_a_worker_imports_no_library_for_its_settings(make_processes):
    names = {"pandas", "matplotlib", "dask", "csv"}
    for name in names:
        pytest.importorskip(name)
    assert not names & set(work.call(make_processes(), eval, "list(__import__('sys').modules)"))


def test_a_setting_applied_in_the_middle_of_an_import_imports_no_other_library(script):
    pytest.importorskip("structlog")
    done = script("""
        import csv, structlog, sys, tempfile, towline

        def job():
            import structlog, tempfile

            return "importlib.metadata" in sys.modules

        print(towline.launch.options(on="process")(job).result())
    """)
    direct = script("import structlog, sys; print('importlib.metadata' in sys.modules)")
    assert (done.stdout, done.stderr) == (direct.stdout, "")


def test_a_setting_that_cannot_be_sent_costs_one_warning_and_no_other_setting(script):
    pytest.importorskip("dask")
    done = script("""
        import threading, dask, towline
        from support.work import WontUnpickle

        read = lambda: sorted(__import__("dask").config.get("shop"))
        with towline.ProcessPool(1) as pool:
            for rows in range(3):
                shop = {"lock": threading.Lock(), "odd": WontUnpickle(), "rows": rows}
                dask.config.set(shop=shop)
                print(pool.submit(read).result())
            print("dask.config[shop.lock]: it cannot be pickled" in towline.explain(pool))
    """)
    assert done.stdout == "['rows']\n" * 3 + "True\n"
    assert [done.stderr.count(f"dask.config[shop.{key}]") for key in ("lock", "odd")] == [1, 1]


def test_a_worker_is_sent_only_what_has_changed(make_processes, monkeypatch):
    monkeypatch.setenv("LARGE", "x" * 20_000)
    pool, sent, send = make_processes(), [], Channel.send
    work.call(pool, region)

    def recording(channel, messages):
        sent.extend(messages)
        send(channel, messages)

    monkeypatch.setattr(Channel, "send", recording)
    work.call(pool, region)
    monkeypatch.setenv("REGION", "eu")
    assert work.call(pool, region) == "eu"
    work.call(pool, region)
    assert [message[0] for message in sent] == [RUN, SETTINGS, RUN, RUN]
    assert sent[1][1] == {"environ": ("os", {"REGION": "eu"}, [])}
    assert b"xxxx" not in pickle.dumps(sent)


def test_threads_that_notice_a_change_together_get_one_version(script):
    done = script("""
        import pickle, threading
        from concurrent.futures import ThreadPoolExecutor
        from support.sync import PATIENCE
        from towline.guards.settings import of_process, sending

        both = threading.Barrier(2, timeout=PATIENCE)

        def dumps(value, limit):
            if value == ["changed"]:
                both.wait()
            return pickle.dumps(value)

        packer, value = sending.Packer(dumps), []
        of_process.activate(of_process.Accessors("shop", "os", {"key": (value.copy, print)}))
        with ThreadPoolExecutor(2) as threads:
            before = packer.version()
            value.append("changed")
            first, second = threads.map(lambda _: packer.version(), range(2))
        print(first is second is packer.version(), [*sending.difference(before, first)])
    """)
    assert (done.stdout, done.stderr) == ("True ['shop']\n", "")


def test_launches_from_threads_that_change_a_setting_settle_on_its_last_value(make_processes):
    pool, barrier = make_processes(2), threading.Barrier(3, timeout=PATIENCE)

    def change(name):
        barrier.wait()
        for count in range(50):
            os.environ[name] = str(count)
            found.append(work.call(pool, os.getenv, name) == str(count))

    with mock.patch.dict(os.environ):
        found, threads = [], [threading.Thread(target=change, args=(f"V{n}",)) for n in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert found == [True] * 150


@pytest.mark.parametrize("where", ["ThreadPool", "ProcessPool"])
def test_a_thread_local_setting_of_an_initializer_lasts_and_one_of_a_task_does_not(script, where):
    pytest.importorskip("sklearn")
    done = script(f"""
        import sklearn, towline

        def set_up():
            sklearn.set_config(working_memory=1)

        def job():
            config = sklearn.get_config()
            sklearn.set_config(working_memory=2, display="text")
            return config["working_memory"], config["assume_finite"], config["display"]

        with towline.{where}(1, initializer=set_up) as pool:
            print(*pool.submit(job).result())
            with sklearn.config_context(assume_finite=True):
                print(*pool.submit(job).result())
            with sklearn.config_context(working_memory=3):
                print(*pool.submit(job).result())
            print(*pool.submit(job).result())
    """)
    lines = ["1 False diagram", "1 True diagram", "3 False diagram", "1 False diagram"]
    assert done.stdout.splitlines() == lines


def test_torchs_profiler_records_a_thread_task_when_it_is_told_to_cover_all_threads():
    torch = pytest.importorskip("torch", minversion="2.5")
    every_thread = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    with torch.profiler.profile(experimental_config=every_thread) as profile:
        towline.launch(torch.mm, torch.ones(2, 2), torch.ones(2, 2)).result()
    assert "aten::mm" in {event.name for event in profile.events()}


PLUGIN = """
import towline, shoplib

def register():
    towline.register_state("shoplib.tenant", shoplib.get, lambda value: shoplib.put(value))
"""
LIBRARY = """
import threading
local = threading.local()
def get(): return getattr(local, "tenant", None)
def put(value): local.tenant = value
"""


def install(folder, entry_point):
    (folder / "shoplib.py").write_text(LIBRARY)
    (folder / "shoplib_towline.py").write_text(PLUGIN)
    info = folder / "shoplib-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: shoplib\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[towline.carriers]\nshoplib = {entry_point}\n")


def test_a_librarys_entry_point_is_loaded_once_that_library_is_imported(script, tmp_path):
    install(tmp_path, "shoplib_towline:register")
    done = script("""
        import sys, towline
        from support.work import call

        launch = towline.launch
        print("importlib.metadata" in sys.modules)
        with towline.ProcessPool(1) as pool:
            print(call(pool, lambda: "shoplib" in sys.modules), "shoplib_towline" in sys.modules)
            import shoplib

            shoplib.put("acme")
            read = lambda: __import__("shoplib").get()
            print(call("thread", read), call(pool, read), call(pool, call, "thread", read))
    """)
    assert (done.stdout, done.stderr) == ("False\nFalse False\nacme acme acme\n", "")


def test_a_broken_entry_point_costs_one_warning(script, tmp_path):
    install(tmp_path, "shoplib_towline:missing")
    done = script("""
        import shoplib, towline

        for on in ("thread", "process") * 2:
            towline.launch.options(on=on)(shoplib.get).result()
    """)
    (warning,) = done.stderr.splitlines()
    assert "shoplib_towline:missing failed" in warning


def test_without_entry_points_a_launch_does_not_load_the_metadata_library(script):
    done = script("""
        import sys, towline

        towline.launch(int).result()
        print("importlib.metadata" in sys.modules)
    """)
    assert done.stdout == "False\n"
