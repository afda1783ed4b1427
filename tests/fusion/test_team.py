"""Threads share a list of kernels, and stop when there is none."""


def test_callers_share_the_helpers_and_get_exact_answers_and_the_helpers_then_end(script):
    script("""
        import threading
        import numpy as np
        import towline
        from support import workloads
        from support.sync import until
        from towline.fusion.codegen.llvm_team import POLLING, seat_words
        from towline.fusion.execution import engine

        backend = engine.cpu_backend()
        team = backend._team
        backend._cpus = team._cpus = 4
        team._reset()
        heat, start = towline.fuse(workloads.heat), workloads.random(128, 256)
        workloads.heat(expected := start.copy(), 20)
        softmax, shared = workloads.fused_softmax(start), []

        def call_until_shared():
            while len(shared) < 300:
                heat(u := start.copy(), 20)
                assert (u == expected).all() and (workloads.fused_softmax(start) == softmax).all()
                shared.extend([1] * (team._mailbox[seat_words(1)[0]] == POLLING))
            return True

        other = towline.launch(call_until_shared)
        assert call_until_shared() and other.result()
        until(lambda: "towline-fusion" not in [thread.name for thread in threading.enumerate()])
        shared.clear()
        assert call_until_shared()
    """)


def test_a_forked_child_gets_helpers_of_its_own(script):
    script("""
        import os, signal
        import towline
        from support import workloads

        heat, start = towline.fuse(workloads.heat), workloads.random(300, 300)
        heat(expected := start.copy(), 50)
        if not (child := os.fork()):
            signal.alarm(30)
            heat(start, 50)
            os._exit(int((start != expected).any()))
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_ctrl_c_stops_a_long_simulation_between_its_lists_of_kernels(script):
    script("""
        import os, signal, threading
        import numpy as np
        import pytest
        import towline

        @towline.fuse
        def count(u, steps):
            for _ in range(steps):
                u[1:] += 1
                u[:1] += 1

        def interrupt():
            while not u[0]:
                pass
            os.kill(os.getpid(), signal.SIGINT)

        u = np.zeros(10**7)
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            count(u, 3000)
        assert u[0] < 3000
    """)
