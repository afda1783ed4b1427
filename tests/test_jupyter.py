"""towline in the cells of a real Jupyter kernel."""

import textwrap
from xml.etree import ElementTree

import pytest

pytest.importorskip("ipykernel")
jupyter_client = pytest.importorskip("jupyter_client")
PATIENCE = 60


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    """`cell(source)` runs it, and returns what it showed by stream name and by media type."""
    folder = tmp_path_factory.mktemp("kernel")
    manager = jupyter_client.KernelManager(connection_file=str(folder / "k.json"), ip="127.0.0.1")
    manager.kernel_spec_manager.kernel_dirs = []  # this interpreter's, not one the user installed
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder))
        manager.start_kernel(cwd=folder)
    client = manager.client()

    def run_cell(source):
        shown = {"stdout": "", "stderr": ""}

        def collect(message):
            content = message["content"]
            if message["msg_type"] == "stream":
                shown[content["name"]] += content["text"]
            shown.update(content.get("data", {}))

        source = textwrap.dedent(source)
        reply = client.execute_interactive(source, output_hook=collect, timeout=PATIENCE)["content"]
        assert reply["status"] == "ok", "\n".join(reply["traceback"])
        return shown

    try:
        client.start_channels()
        client.wait_for_ready(PATIENCE)
        run_cell("import os, towline\nremote = towline.launch.options(on='process')")
        yield run_cell
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


def test_the_kernels_own_variables_cause_no_warning(cell):
    shown = cell("await remote(abs, -1)\nprint(towline.explain())")
    assert shown["stderr"] == "" and "parent" not in shown["stdout"]


def test_await_and_result_both_work_at_the_top_level(cell):
    assert cell("await towline.launch(abs, -1)")["text/plain"] == "1"
    assert cell("await remote(os.getpid) != os.getpid()")["text/plain"] == "True"
    assert cell("remote(abs, -2).result()")["text/plain"] == "2"
    cell("task = remote(abs, -3)")
    assert cell("await task")["text/plain"] == "3"


def test_workers_see_the_latest_definition_of_a_function_and_its_globals(cell):
    use = "await towline.parallel_map(outer, [1, 2], on='process')"
    cell("scale = 10\ndef inner(x): return x * scale\ndef outer(x): return inner(x)")
    assert cell(use)["text/plain"] == "[10, 20]"
    cell("def inner(x): return x + scale")
    assert cell(use)["text/plain"] == "[11, 12]"
    cell("scale = 100")
    assert cell(use)["text/plain"] == "[101, 102]"


def test_a_redefined_class_goes_out_and_comes_back_as_itself(cell):
    cell("def grow(box): return Box(box.size())")
    for factor in (2, 3):
        cell(f"""
            import dataclasses

            @dataclasses.dataclass
            class Box:
                side: int
                def size(self): return self.side * {factor}
        """)
        shown = cell("box = await remote(grow, Box(5))\nbox.side, type(box) is Box")
        assert shown["text/plain"] == f"({5 * factor}, True)"


def test_a_cells_variable_travels_and_its_error_class_comes_back(cell):
    cell("""
        from contextvars import ContextVar
        user = ContextVar("user")
        class Refused(Exception): pass
        def refuse(): raise Refused(user.get())
    """)
    shown = cell("""
        user.set("ada")
        try:
            await remote(refuse)
        except Refused as error:
            print(error)
    """)
    assert shown["stdout"] == "ada\n"


@pytest.mark.parametrize("on", ["thread", "process"])
def test_a_progress_bar_shows_in_the_cell_that_runs_the_loop(cell, on):
    for size in (50, 60):  # the second time, the threads were started by an earlier cell
        shown = cell(f"await towline.parallel_for(abs, range({size}), on='{on}', progress='rows')")
        assert "rows: 100%" in shown["stderr"] and f"{size}/{size}" in shown["stderr"]


def test_what_a_worker_prints_shows_in_the_cell_that_launched_it(cell):
    for word in "first", "second":
        shown = cell(f"await remote(lambda: print({word!r}) or print('!', file=os.sys.stderr))")
        assert (shown["stdout"], shown["stderr"]) == (f"{word}\n", "!\n")


@pytest.mark.parametrize("magic", ["%autoreload 2", "%autoreload 3"])
def test_workers_run_the_code_that_autoreload_has_loaded(cell, magic):
    name = f"edited{magic[-1]}"
    cell(f"""
        def edit(answer):
            with open("{name}.py", "w") as file:
                file.write(f"def inner(): return {{answer}}\\ndef outer(): return inner()\\n")
            os.utime("{name}.py", (answer, answer))

        edit(1)
        __import__("importlib").invalidate_caches()
    """)
    cell(f"%load_ext autoreload\n{magic}\nimport {name}")
    try:
        for answer in 1, 2, 3:
            assert cell(f"await remote({name}.outer)")["text/plain"] == str(answer)
            cell(f"edit({answer + 1})")
    finally:
        cell("%autoreload 0")


def test_a_graph_shows_as_a_picture_and_runs(cell):
    shown = cell("""
        def double(x): return 2 * x
        graph = towline.TaskGraph()
        node = graph.options(on="process")(double, graph.input("x"))
        graph
    """)
    assert "double" in "".join(ElementTree.fromstring(shown["image/svg+xml"]).itertext())
    assert cell("await graph.run(node, x=4)")["text/plain"] == "8"
