"""State between processes: what is found, what stays behind, and what `explain` says."""

import contextvars
import gc
import threading
import types
import weakref

import pytest
from support import work
from support.sync import until

import towline
from towline.guards.context import crawler, references


def test_variables_are_found_on_modules_and_on_classes(processes):
    with work.bound(work.request, {"id": [1]}), work.bound(work.Settings.locale, "fr"):
        found = work.call(processes, lambda: (work.request.get(), work.Settings.locale.get()))
    assert found == ({"id": [1]}, "fr")


def test_a_value_changed_in_place_travels_as_it_is_now(processes):
    with work.bound(work.request, values := []):
        for i in range(4):
            values.append(i)
            assert work.call(processes, work.get_request) == values


def test_a_variable_in_no_module_does_not_fail_the_task(processes):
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


def is_set():
    return work.anything.get() is not None


FLAWS = {"too large": lambda: bytes(100_000), "a lock": threading.Lock}
HOLDERS = {
    "dict": lambda inner: inner,
    "nested": lambda inner: {"request": [inner]},
    "object": lambda inner: types.SimpleNamespace(state=inner),
    "tuple": lambda inner: ("request", inner),
    "wide": lambda inner: [*({"n": n} for n in range(500)), inner],
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("flaw", FLAWS)
@pytest.mark.parametrize("mend", [dict.clear, lambda inner: inner.update(part=None)])
def test_a_value_travels_as_soon_as_it_is_mended_in_place(processes, holder, flaw, mend):
    with work.bound(work.anything, HOLDERS[holder](inner := {})):
        for _ in range(2):
            inner["part"] = FLAWS[flaw]()
            assert not any(work.call(processes, is_set) for _ in range(3))
            mend(inner)
            assert work.call(processes, is_set)


class Flaky:
    """Whether it can be pickled depends on something outside it."""

    is_broken = True

    def __reduce__(self):
        if Flaky.is_broken:
            raise TypeError("not yet")
        return int, ()


def test_a_value_that_is_mended_from_outside_travels_in_the_end(processes, monkeypatch):
    with work.bound(work.anything, Flaky()):
        assert not work.call(processes, is_set)
        monkeypatch.setattr(Flaky, "is_broken", False)
        assert any(work.call(processes, is_set) for _ in range(40))


def test_a_carriers_value_travels_once_it_is_mended(script):
    done = script("""
        import threading, towline
        from support import carried, work

        carried.set_tenant(tenant := {"lock": threading.Lock()})
        with towline.ProcessPool(1) as pool:
            print(work.call(pool, carried.get_tenant))
            tenant["lock"] = None
            print(work.call(pool, carried.get_tenant))
    """)
    assert done.stdout == "None\n{'lock': None}\n"


def test_a_value_that_stayed_behind_is_not_kept_alive(processes):
    with work.bound(work.anything, value := work.WontPickle()):
        assert not work.call(processes, is_set)
    reference = weakref.ref(value)
    del value
    assert work.call(processes, abs, -1) == 1
    until(lambda: gc.collect() is None or reference() is None)


class Session:
    def __init__(self):
        self.local = threading.local()


COPIES = []


def count_calls(session):
    COPIES.append(weakref.ref(session.local))
    session.local.calls = getattr(session.local, "calls", 0) + 1
    return session.local.calls


def are_copies_freed():
    gc.collect()
    return not any(reference() for reference in COPIES)


def test_a_thread_local_in_an_argument_lasts_in_the_worker_until_the_original_is_freed(
    make_processes,
):
    pool, session = make_processes(), Session()
    assert [work.call(pool, count_calls, session) for _ in range(3)] == [1, 2, 3]
    assert not work.call(pool, are_copies_freed)
    reference = weakref.ref(session.local)
    del session
    until(lambda: gc.collect() is None or reference() is None)
    until(lambda: work.call(pool, are_copies_freed))


class Default:
    pass


def test_variables_in_arguments_do_not_pile_up(processes):
    defaults = weakref.WeakSet()

    def launch_one():
        defaults.add(default := Default())
        work.call(processes, type, [contextvars.ContextVar("made for one call", default=default)])

    for _ in range(200):
        launch_one()
    # A pool keeps its latest calls for a moment, and their variables go when later ones come.
    assert until(lambda: launch_one() or gc.collect() is None or len(defaults) < 50)


@pytest.mark.parametrize("make", [threading.local, lambda: contextvars.ContextVar("per request")])
def test_modules_are_not_searched_again_for_each_new_argument(monkeypatch, make):
    searched, search = [], crawler.Crawler.search
    references.reduce(make())
    monkeypatch.setattr(crawler.Crawler, "search", lambda c, m: searched.append(m) or search(c, m))
    for _ in range(20):
        references.reduce(make())
    assert len(searched) < 20


def test_a_search_passes_over_extension_types_that_have_not_been_used(script):
    script("""
        import _socket, threading
        from towline.guards.context import references

        assert references.locate(threading.local()) is None
    """)


def test_a_thread_local_that_a_module_gains_is_found_there():
    references.reduce(threading.local())  # a miss must not hide one that a module gains later
    globals()["LATE"] = late = threading.local()
    try:
        assert references.locate(late) == (__name__, ("LATE",))
    finally:
        del globals()["LATE"]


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
