"""What `import towline` offers, and what it costs."""

import types

import pytest

import towline

ERRORS = ["TaskCancelled", "WorkerCrashed", "Overloaded", "RuntimeClosed", "DeviceError"]
ERRORS += ["FusionError"]
PUBLIC = [
    *["launch", "Task", "cancelled", "checkpoint", "shared_array", "broadcast", "Broadcast"],
    *["parallel_for", "parallel_map", "parallel_reduce", "stream"],
    *["Runtime", "run", "ThreadPool", "ProcessPool"],
    *["ThreadLocalState", "ThreadLocalStateGuard", "propagate"],
    *["register_state", "keep_local", "explain"],
    *["CUDAGuard", "OptionalCUDAGuard", "CUDAStreamGuard"],
    *["current_device"],
    *["isolate", "DebugInfoGuard"],
    *["debug_info"],
    *["include_keys", "exclude_keys"],
    *["no_grad", "enable_grad", "inference_mode", "is_grad_enabled"],
    *["DevicePool"],
    *["ThreadDataRegistry"],
    *["record_function", "add_callback"],
    *["profile"],
    *["on_loop"],
    *["TaskGraph"],
    *["Node"],
    *["dask_get"],
    *["fuse"],
    *["DaskPool"],
    *["batched"],
    *["scope", "time_left"],
    *["TowlineError", *ERRORS],
]
HEAVY = {"numpy", "torch", "cupy", "llvmlite", "dask", "distributed"}


def test_the_public_names_are_exactly_these():
    assert sorted(towline.__all__) == sorted(PUBLIC)


def test_every_public_name_resolves_and_no_module_replaces_it():
    values = {name: getattr(towline, name) for name in towline.__all__}
    assert [name for name, value in values.items() if isinstance(value, types.ModuleType)] == []
    assert all(getattr(towline, name) is value for name, value in values.items())
    assert set(values) <= set(dir(towline))


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no_such_name"):
        _ = towline.no_such_name


@pytest.mark.parametrize("name", ERRORS)
def test_our_errors_share_one_base(name):
    assert issubclass(getattr(towline, name), towline.TowlineError)


@pytest.mark.parametrize("statement", ["import towline", "from towline import *"])
def test_importing_starts_no_thread_loads_nothing_heavy_and_patches_nothing(script, statement):
    done = script(f"""
        import asyncio, builtins, signal, sys, threading

        def hooks():
            return (
                builtins.__import__, list(sys.meta_path), sys.excepthook, threading.excepthook,
                dict(vars(threading.Thread)), dict(vars(asyncio.BaseEventLoop)),
                signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGCHLD),
            )

        before = hooks()
        {statement}
        print(threading.active_count(), sorted({HEAVY} & set(sys.modules)), hooks() == before)
    """)
    assert done.stdout == "1 [] True\n"


def test_running_work_loads_nothing_heavy_here_or_in_the_worker(script):
    done = script(f"""
        import sys, towline

        def loaded():
            return sorted({HEAVY} & set(sys.modules))

        with towline.ProcessPool(1) as pool:
            print(towline.launch.options(on=pool)(loaded).result(), towline.launch(loaded).result())
    """)
    assert done.stdout == "[] []\n"


def test_the_bare_folder_names_are_left_to_others(script):
    done = script("""
        import sys
        from towline import *

        launch(int).result()
        print(sorted({"runtime", "executors", "guards"} & set(sys.modules)))
    """)
    assert done.stdout == "[]\n"
