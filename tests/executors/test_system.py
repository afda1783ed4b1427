"""The process pool without the calls that only Linux has, and with SIGPIPE's default action."""

from pathlib import Path

import pytest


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


def test_with_linuxs_calls_hidden_a_pool_really_does_without_them(request, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "support" / "not_linux"))
    done = request.getfixturevalue("script")("""
        import os, threading, towline

        with towline.ProcessPool(1) as pool:
            large = pool.submit(bytearray, 1_000_000).result()
            print(pool.submit(lambda: [thread.name for thread in threading.enumerate()]).result())
            links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
            print([link for link in links if "memfd" in link or "pidfd" in link])
    """)
    assert done.stdout == "['MainThread', 'towline-lifeline']\n[]\n"


@pytest.mark.parametrize("size", [1, 1_000_000], ids=["message", "descriptor"])
def test_writing_to_a_dead_worker_does_not_kill_an_application_that_dies_of_sigpipe(script, size):
    done = script(f"""
        import os, signal, socket, towline
        from towline.executors.process.channel import Channel
        from towline.executors.remote import pickling

        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        channel = Channel(*[socket.socketpair()[0].detach() for _ in range(2)], blocking=False)
        try:
            wire = pickling.pack(bytes({size})).wire()
            channel.send([wire if type(wire) is bytes else channel.segments().write(wire)])
        except BrokenPipeError:
            print("an error", signal.pthread_sigmask(signal.SIG_BLOCK, []))

        with towline.ProcessPool(1) as pool:
            for _ in range(10):
                os.kill(pool.submit(os.getpid).result(), signal.SIGKILL)
                towline.launch.options(on=pool, retries=1)(len, bytes({size})).result()
    """)
    assert done.stdout == "an error set()\n"
