"""State between processes: what is found, what stays behind, and what `explain` says."""

import contextvars

import pytest
from support import work

import towline


def test_variables_are_found_on_modules_and_on_classes(processes):
    with work.bound(work.request, {"id": [1]}), work.bound(work.Settings.locale, "fr"):
        found = work.call(processes, lambda: (work.request.get(), work.Settings.locale.get()))
    assert found == ({"id": [1]}, "fr")


def test_a_value_changed_in_place_travels_as_it_is_now(processes):
    with work.bound(work.request, values := []):
        for i in range(4):
            values.append(i)
            assert work.call(processes, work.get_request) == values


def test_a_variable_with_no_home_does_not_fail_the_task(processes):
    with work.bound(contextvars.ContextVar("homeless"), 1), work.bound(work.request, "r1"):
        assert work.call(processes, work.get_request) == "r1"


def test_a_scripts_own_variables_travel(script):
    done = script("""
        import contextvars, towline
        from support.work import call

        user = contextvars.ContextVar("not the attribute's name", default="unset")

        class App:
            locale = contextvars.ContextVar("locale", default="unset")

        def read():
            return user.get(), App.locale.get()

        with towline.ProcessPool(1) as pool:
            print(*call(pool, read))
            for name in ("ann", "bob"):
                user.set(name)
                App.locale.set(name.upper())
                print(*call(pool, read), *call(pool, call, "process", read))
    """)
    assert done.stdout == "unset unset\nann ANN ann ANN\nbob BOB bob BOB\n"


def test_a_module_is_not_imported_for_its_state_but_gets_it_when_it_is(script, tmp_path):
    (tmp_path / "late.py").write_text(
        "import contextvars\nvar = contextvars.ContextVar('var', default='unset')\n"
    )
    done = script("""
        import contextvars, sys, late, towline
        from support.work import call

        def read():
            import late
            return late.var.get()

        late.var.set("carried")
        with towline.ProcessPool(1) as pool:
            print(call(pool, lambda: "late" in sys.modules), call(pool, read), call(pool, read))
            print(contextvars.Context().run(call, pool, read))
    """)
    assert done.stdout == "False carried carried\nunset\n"


@pytest.mark.parametrize("value", ["work.WontPickle()", "work.WontUnpickle()", "bytes(65 << 10)"])
def test_a_value_that_cannot_travel_stays_behind_with_one_warning(script, value):
    done = script(f"""
        import logging, towline
        from support import work

        logging.basicConfig()
        work.request.set("r1")
        with towline.ProcessPool(1) as pool:
            for _ in range(3):
                work.anything.set({value})
                print(*work.call(pool, lambda: (work.request.get(), work.anything.get() is None)))
            work.anything.set("small")
            print(work.call(pool, lambda: work.anything.get()))
    """)
    assert done.stdout == "r1 True\n" * 3 + "small\n"
    assert sum("anything" in line for line in done.stderr.splitlines()) == 1


def test_a_value_under_the_limit_travels(processes):
    with work.bound(work.request, bytes(60 << 10)):
        assert len(work.call(processes, work.get_request)) == 60 << 10


@pytest.mark.parametrize("problem", ["unpicklable", "too large"])
def test_a_value_that_stays_behind_is_not_tried_at_every_launch(processes, problem):
    attempts = []

    class Request:
        def __reduce__(self):
            attempts.append(1)
            if problem == "unpicklable":
                raise TypeError("holds a socket")
            return bytes, (bytes(100_000),)

    with work.bound(work.anything, Request()):
        assert [work.call(processes, abs, -1) for _ in range(30)] == [1] * 30
    assert len(attempts) <= 3


def test_what_is_kept_local_reaches_threads_but_no_process(script):
    done = script("""
        import towline
        from support import carried, work

        def read():
            return work.request.get(), carried.get_tenant(), work.anything.get()

        work.request.set("secret")
        work.anything.set("public")
        carried.set_tenant("acme")
        with towline.ProcessPool(1) as pool:
            print(*work.call(pool, read))
            towline.keep_local(work.request)
            towline.keep_local("support.tenant")
            print(*work.call(pool, read))
            print(*work.call("thread", read))
    """)
    assert done.stdout == "secret acme public\nunset None public\nsecret acme public\n"


def test_explain_says_what_travels_what_stays_and_why():
    with work.bound(work.request, "r1"), work.bound(work.anything, work.WontPickle()):
        process, thread = towline.explain(on="process"), towline.explain(on="thread")
    for name in ("request", "anything"):
        assert name in process and name in thread
    assert "refuses to travel" in process and "refuses to travel" not in thread
    assert "initializer" in process
