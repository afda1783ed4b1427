"""A child that is forked while another thread traces or compiles can use the same function."""

import pytest


@pytest.mark.parametrize("during", ["tracing", "compiling"])
def test_a_forked_child_can_compile(script, during):
    script(f"""
        import os, signal, threading
        import numpy as np
        import towline
        from llvmlite import binding

        parent, inside, resume = os.getpid(), threading.Event(), threading.Event()

        def pause(where):
            if where == {during!r} and os.getpid() == parent:
                inside.set()
                resume.wait()

        @towline.fuse
        def double(x):
            pause("tracing")
            return x * 2

        def parse(*args, real=binding.parse_assembly):
            with binding.ffi.lib._lock:  # which llvmlite holds during each call of LLVM
                pause("compiling")
                return real(*args)

        binding.parse_assembly = parse
        thread = threading.Thread(target=double, args=(np.ones(3),))
        thread.start()
        inside.wait()
        if {during!r} == "compiling":  # the fork waits for LLVM, so let that go on once it begins
            os.register_at_fork(before=resume.set)
        if not (child := os.fork()):
            signal.alarm(30)
            os._exit(double(np.ones(3, "f4")).tolist() != [2, 2, 2])
        resume.set()
        thread.join()
        assert os.waitpid(child, 0)[1] == 0
    """)
