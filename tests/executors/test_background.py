"""Background threads are added for actions that block, and not for ones that are only slow."""


def test_threads_that_keep_taking_actions_get_no_more_threads(script):
    done = script("""
        import itertools, threading
        from support.sync import until
        from towline.executors.core import background

        threads, may_finish = background.Threads("slow"), threading.Semaphore(0)
        queued, began, pauses = threading.Event(), [], itertools.count(1)

        def action():
            began.append(threading.get_ident())
            may_finish.acquire()

        def pause(_):
            queued.wait()
            if next(pauses) % 3 == 0 and (count := len(began)) < 28:
                may_finish.release()
                until(lambda: len(began) > count)

        background.sleep = pause
        for count in range(1, 9):
            threads.submit(action)
            until(lambda: len(began) == count)
        for _ in range(20):
            threads.submit(action)
        queued.set()
        until(lambda: len(began) == 28)
        print(len(set(began)))
    """)
    assert done.stdout == "8\n"


def test_any_number_of_blocked_actions_delay_the_next_only_for_a_while(script):
    done = script("""
        import threading
        from support.sync import PATIENCE
        from towline.executors.core import background

        everyone = threading.Barrier(201)
        for _ in range(200):
            background.submit(everyone.wait)
        everyone.wait(PATIENCE)
        print("met")
    """)
    assert done.stdout == "met\n"
