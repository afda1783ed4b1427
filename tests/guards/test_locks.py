"""A child that is forked while another thread holds one of the guards' locks does not hang."""

import pytest

LOCKS = {
    "carriers": "carriers._lock",
    "libraries": "libraries._lock",
    "grad mode": "grad_mode._lock",
    "devices": "devices._lock",
    "a simulated stream": "stream._queue._lock",
    "a future": "future._condition",
    "a registry": "registry._shards._lock",
    "a thread's value": "registry._shards.local.shard.lock",
    "sys.monitoring's tool": "getattr(suspension, '_lock', carriers._lock)",
}


@pytest.mark.parametrize("lock", LOCKS)
def test_a_forked_child_finds_the_lock_free(script, lock):
    script(f"""
        import asyncio, os, threading, warnings, towline
        from towline.guards.context import carriers, libraries
        from towline.guards.cuda import devices
        from towline.guards.tasklocal import grad_mode, suspension
        from towline.testing import simulated_devices

        warnings.simplefilter("ignore", DeprecationWarning)
        registry = towline.ThreadDataRegistry(list)
        registry.add([1])
        with simulated_devices(1) as sim:
            stream = sim.stream()
        future = towline.ThreadPool(1).submit(abs, -1)
        future.result()
        taken, forked = threading.Event(), threading.Event()

        def hold(lock):
            with lock:
                taken.set()
                forked.wait()

        async def use_every_lock():
            import decimal

            with simulated_devices(2), towline.CUDAGuard(1), towline.no_grad():
                stream.synchronize()
                assert future.result() == 1
                registry.add([2])
                assert await towline.launch(registry.total) == [1, 2]

        threading.Thread(target=hold, args=[{LOCKS[lock]}]).start()
        taken.wait()
        if os.fork() == 0:
            asyncio.run(use_every_lock())
            os._exit(0)
        forked.set()
        assert os.wait()[1] == 0
    """)
