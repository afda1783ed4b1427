"""A worker is sent only what has changed in the caller's state, and still sees all of it."""

import random
from contextvars import Context, ContextVar

import pytest

from towline import launch

NAMES = [f"variable_{n}" for n in range(40)]
globals().update({name: ContextVar(name) for name in NAMES})


@pytest.mark.parametrize("seed", range(3))
def test_each_task_sees_its_own_callers_values_however_they_change(processes, seed):
    chance, go = random.Random(seed), launch.options(on=processes)
    variables = [globals()[name] for name in NAMES]
    kinds = [0, 0.0, False, None, "a", "b" * 5000, b"c", (1, 2), [1], {"k": 1}, 2**80, range(2)]

    def read_and_spoil():
        seen = [var.get("unset") for var in variables]
        text = repr(seen)
        for var, value in zip(variables, seen, strict=True):
            var.set("spoilt")
            if type(value) is list:
                value.append("spoilt")
        return text

    def step():
        for var in chance.sample(variables, chance.choice([0, 1, 1, 1, 8])):
            if type(old := var.get(None)) is list:
                old.append(len(old))
            value = chance.choice([*kinds, old, str(chance.random())])
            var.set(value.copy() if value is not old and type(value) is list else value)
        return go(read_and_spoil), repr([var.get("unset") for var in variables])

    contexts, launched = [Context()], []
    for _ in range(400):
        if chance.random() < 0.05:
            contexts.append(chance.choice([Context(), *contexts]).copy())
        launched.append(chance.choice(contexts[-3:]).run(step))
    assert [task.result() for task, _ in launched] == [expected for _, expected in launched]


def test_a_value_that_waits_for_its_module_arrives_from_a_caller_that_is_a_worker_too(script):
    script("""
        import towline.testing
        from support import work

        def job():
            from support import work
            return work.request.get()

        with towline.testing.inline():
            towline.launch.options(on="process")(int).result()
        work.request.set("mine")
        assert towline.launch.options(on="process")(job).result() == "mine"
    """)
