"""The process pool on a Python that lacks Linux's newer calls, as conda's builds do."""


def test_workers_run_and_crashes_are_seen_without_memfd_and_pidfd(script):
    done = script("""
        import os, towline

        for name in ("memfd_create", "pidfd_open"):
            vars(os).pop(name, None)
        with towline.ProcessPool(1) as pool:
            print(pool.submit(len, bytes(1_000_000)).result())
            print(type(pool.submit(os._exit, 1).exception()).__name__)
    """)
    assert done.stdout.split() == ["1000000", "WorkerCrashed"]
