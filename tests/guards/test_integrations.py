"""Real libraries' state: to a thread, to a process, and from a process's nested launch.

Each job imports its library itself, as a worker's first use of it would.
"""

import decimal
import sys
from functools import partial

import pytest
from support import work

import towline


@pytest.fixture(scope="module")
def lone_worker():
    """One worker, so that torch loads once and each task follows the last."""
    with towline.ProcessPool(1) as pool:
        yield pool


@pytest.fixture(params=["thread", "process", "nested"])
def elsewhere(request, lone_worker):
    """`elsewhere(fn)` is `fn()`'s result by each route in turn."""
    with towline.ThreadPool(1) as thread:
        yield {
            "thread": partial(work.call, thread),
            "process": partial(work.call, lone_worker),
            "nested": partial(work.call, lone_worker, work.call, "process"),
        }[request.param]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_the_decimal_context_travels_as_a_copy(elsewhere):
    def job():
        third = decimal.Decimal(1) / 3
        decimal.getcontext().prec = 2
        return str(third)

    with decimal.localcontext(prec=5, rounding=decimal.ROUND_UP):
        assert [elsewhere(job), elsewhere(job)] == ["0.33334"] * 2
        assert decimal.getcontext().prec == 5
    assert elsewhere(job) == str(decimal.Decimal(1) / 3)


def test_the_decimal_context_is_copied_at_the_snapshot():
    with decimal.localcontext(prec=5) as context:
        state = towline.ThreadLocalState()
        context.prec = 9
        state.run(lambda: setattr(decimal.getcontext(), "prec", 2))
        assert state.run(lambda: decimal.getcontext().prec) == 5


def test_numpys_error_state_and_print_options_travel(elsewhere):
    np = pytest.importorskip("numpy", minversion="2.1")

    def job():
        import numpy

        return numpy.geterr()["divide"], str(numpy.array([1 / 3]))

    with np.errstate(divide="raise"), np.printoptions(precision=2):
        assert elsewhere(job) == ("raise", "[0.33]")
    assert elsewhere(job) == ("warn", "[0.33333333]")


def test_a_contextvars_extras_registry_travels(elsewhere):
    from support.registries import current

    def job():
        from support.registries import current

        return current.user

    with current(user="ann"):
        assert elsewhere(job) == "ann"
    assert elsewhere(job) == "nobody"


def test_a_registry_attribute_made_at_run_time_travels(elsewhere):
    from support.registries import current

    def job():
        from support.registries import current

        return getattr(current, "made_later", None)

    with current(made_later=1):
        assert elsewhere(job) == 1
    assert elsewhere(job) is None


def test_structlogs_bound_variables_travel(elsewhere):
    structlog = pytest.importorskip("structlog")

    def job():
        import structlog

        found = structlog.contextvars.get_contextvars()
        structlog.contextvars.bind_contextvars(leak=True)
        return found

    with structlog.contextvars.bound_contextvars(request_id="r1", attempt=2):
        assert elsewhere(job) == {"request_id": "r1", "attempt": 2}
    assert elsewhere(job) == structlog.contextvars.get_contextvars() == {}


def test_a_workers_spans_have_the_right_parent_and_baggage(elsewhere):
    sdk = pytest.importorskip("opentelemetry.sdk.trace")
    from opentelemetry import baggage, context

    def job():
        from opentelemetry import baggage
        from opentelemetry.sdk.trace import TracerProvider

        parent = TracerProvider().get_tracer("worker").start_span("child").parent
        return parent and (parent.trace_id, parent.span_id), baggage.get_baggage("tenant")

    token = context.attach(baggage.set_baggage("tenant", "acme"))
    try:
        with sdk.TracerProvider().get_tracer("caller").start_as_current_span("parent") as span:
            assert elsewhere(job) == ((span.context.trace_id, span.context.span_id), "acme")
    finally:
        context.detach(token)
    assert elsewhere(job) == (None, None)


TORCH_MODES = {
    "no_grad": lambda torch: torch.no_grad(),
    "inference_mode": lambda torch: torch.inference_mode(),
    "autocast": lambda torch: torch.autocast("cpu", dtype=torch.bfloat16),
    "autocast float16": lambda torch: torch.autocast("cpu", dtype=torch.float16),
    "default device": lambda torch: torch.device("meta"),
}


@pytest.mark.parametrize("mode", TORCH_MODES.values(), ids=list(TORCH_MODES))
def test_torchs_modes_travel_and_do_not_stay(torch, elsewhere, mode):
    def job():
        import torch

        x = torch.ones(2, 2, requires_grad=True)
        y = x @ x
        return y.requires_grad, y.is_inference(), str(y.dtype), y.device.type

    plain = job()
    with mode(torch):
        assert elsewhere(job) == job() != plain
    assert elsewhere(job) == plain


def test_torchs_set_default_device_travels(torch, elsewhere):
    torch.set_default_device("meta")
    try:
        assert elsewhere(lambda: __import__("torch").empty(1).device.type) == "meta"
    finally:
        torch.set_default_device(None)


def test_a_task_that_switches_grad_off_does_not_affect_the_next(torch, elsewhere):
    def job():
        import torch

        before = torch.is_grad_enabled()
        torch.set_grad_enabled(False)
        return before

    assert [elsewhere(job), elsewhere(job), torch.is_grad_enabled()] == [True] * 3


def test_autocasts_weight_cache_does_not_outlast_the_task(torch, pool_factory):
    pool, weight = pool_factory("thread", 1), torch.ones(1, 1, requires_grad=True)
    for value in (2.0, 3.0):
        weight.data.fill_(value)
        with torch.autocast("cpu"):
            assert work.call(pool, lambda: (torch.ones(1, 1) @ weight).item()) == value


@pytest.mark.parametrize("keep", [True, False])
@pytest.mark.parametrize("source", [True, False])
def test_without_keep_grad_mode_the_target_keeps_its_own(torch, keep, source):
    with torch.set_grad_enabled(source):
        state = towline.ThreadLocalState(keep_grad_mode=keep)
    target = not source
    with torch.set_grad_enabled(target):
        assert state.run(torch.is_grad_enabled) == (source if keep else target)
        with towline.ThreadLocalStateGuard(state):
            assert torch.is_grad_enabled() == (source if keep else target)
        assert torch.is_grad_enabled() == target


def test_a_plain_snapshot_switches_the_targets_modes_off(torch):
    state = towline.ThreadLocalState()

    def modes():
        return torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")

    with torch.inference_mode(), torch.autocast("cpu"):
        assert (state.run(modes), modes()) == ((False, False), (True, True))


def test_a_worker_loads_a_library_only_when_the_task_does(torch, make_processes):
    np = pytest.importorskip("numpy")

    def job():
        loaded = {"numpy", "torch"} & set(sys.modules)
        import numpy
        import torch

        return loaded, numpy.geterr()["divide"], torch.is_grad_enabled()

    pool = make_processes()
    with torch.no_grad(), np.errstate(divide="raise"):
        assert work.call(pool, job) == (set(), "raise", False)
    assert work.call(pool, job)[1:] == ("warn", True)
