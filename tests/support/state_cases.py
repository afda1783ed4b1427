"""Every kind of state that towline knows of: how to set it, what shows it, and where it goes.

`tests/guards/test_real_state.py` runs these, and the table in `docs/state.md` is made from them:

    python tests/support/state_cases.py

A probe imports its library itself, as a task's first use of it would.
"""

import contextlib
import importlib
import os
import sys
import time
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

# Where a task finds it. A nested launch inside a process worker finds what that worker does.
EVERYWHERE = frozenset({"thread", "process", "nested", "cluster"})
THIS_MACHINE = frozenset({"thread", "process", "nested"})
THREADS = frozenset({"thread"})
NOWHERE = frozenset()


class Case(NamedTuple):
    name: str  # as `explain` gives it
    what: str  # for the docs; the cases of one row repeat it
    reaches: frozenset
    module: str
    setting: Callable  # takes that module, and gives a context manager
    shown_by: str  # an expression of that module, `m`

    def probe(self):
        return evaluate, self.module, self.shown_by


def evaluate(module, expression):
    m = importlib.import_module(module)
    try:
        return str(eval(expression, {"m": m, "load": importlib.import_module}))
    except Exception as error:
        return type(error).__name__


@contextlib.contextmanager
def changed(get, put, value):
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)


@contextlib.contextmanager
def _time_zone(_):
    try:
        with mock.patch.dict(os.environ, TZ="XYZ-9"):
            time.tzset()
            yield
    finally:
        time.tzset()


def _locale(m):
    def put(name):
        return m.setlocale(m.LC_NUMERIC, name)

    return changed(lambda: put(None), put, "C" if put(None) != "C" else "C.UTF-8")


@contextlib.contextmanager
def _span(m):
    from opentelemetry import baggage, context

    token = context.attach(baggage.set_baggage("tenant", "acme"))
    try:
        with m.use_span(m.NonRecordingSpan(m.SpanContext(7, 8, is_remote=False))):
            yield
    finally:
        context.detach(token)


@contextlib.contextmanager
def _sentry(scope):
    with scope as forked:
        forked.set_tag("tenant", "acme")
        yield


@contextlib.contextmanager
def _flush_denormal(torch):
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def _function_mode(torch):
    class Sevens(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return 7 if func is torch.ones else func(*args, **kwargs or {})

    return Sevens()


def _dispatch_mode(torch):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Zeros(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {}).zero_()

    return Zeros()


def _saved_hooks(torch):
    if not hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks"):
        __import__("pytest").skip("torch cannot read its hooks before 2.8")
    return torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach() * 0, lambda t: t)


@contextlib.contextmanager
def _session(orm):
    SESSIONS.append(sessions := orm.scoped_session(orm.sessionmaker()))
    sessions().info["user"] = "ann"
    try:
        yield
    finally:
        SESSIONS.pop().remove()


SESSIONS = []


def set_up_django():
    import django
    from django.conf import settings

    if not settings.configured:
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
        with mock.patch.dict(os.environ):
            settings.configure(USE_TZ=True, TIME_ZONE="UTC", DATABASES={"default": database})
            settings.LOGGING_CONFIG = None
            django.setup()


@contextlib.contextmanager
def _request(flask):
    with flask.Flask("shop").test_request_context("/cart"):
        yield


def _flag(owner, name, value):
    return changed(lambda: getattr(owner, name), lambda v: setattr(owner, name, v), value)


def row(name, what, reaches, module, *checks):
    return [Case(name, what, reaches, module, setting, shown) for setting, shown in checks]


CASES = [
    *row(
        "request",
        "Any `ContextVar`, under its own name",
        EVERYWHERE,
        "support.work",
        (lambda m: m.bound(m.request, "r1"), "m.request.get()"),
    ),
    *row(
        "environ",
        "`os.environ`",
        THIS_MACHINE,
        "os",
        (lambda m: mock.patch.dict(m.environ, REGION="eu"), "m.getenv('REGION')"),
    ),
    *row(
        "python",
        "The locale, `time.tzset`, the recursion limit and the limit on an integer's digits",
        THIS_MACHINE,
        "locale",
        (_locale, "m.setlocale(m.LC_NUMERIC)"),
        (_time_zone, "load('time').localtime(0).tm_hour, load('time').tzname"),
        (
            lambda m: changed(sys.getrecursionlimit, sys.setrecursionlimit, 4321),
            "load('sys').getrecursionlimit()",
        ),
        (
            lambda m: changed(sys.get_int_max_str_digits, sys.set_int_max_str_digits, 700),
            "len(str(10**800))",
        ),
    ),
    *row(
        "calendar",
        "`calendar.setfirstweekday`",
        THIS_MACHINE,
        "calendar",
        (lambda m: changed(m.firstweekday, m.setfirstweekday, 6), "m.weekheader(2)"),
    ),
    *row(
        "csv",
        "`csv.field_size_limit`",
        THIS_MACHINE,
        "csv",
        (lambda m: changed(m.field_size_limit, m.field_size_limit, 2), "[*m.reader(['long'])]"),
    ),
    *row(
        "decimal.context",
        "The `decimal` context",
        EVERYWHERE,
        "decimal",
        (lambda m: m.localcontext(prec=3), "m.Decimal(1) / 3"),
    ),
    *row(
        "decimal.DefaultContext",
        "The precision and rounding of new `decimal` contexts",
        THIS_MACHINE,
        "decimal",
        (lambda m: _flag(m.DefaultContext, "prec", 3), "m.Context().prec"),
    ),
    *row(
        "gettext",
        "`gettext`'s domain and folders",
        THIS_MACHINE,
        "gettext",
        (lambda m: changed(m.textdomain, m.textdomain, "shop"), "m.textdomain()"),
    ),
    *row(
        "multiprocessing",
        "The authentication key, which a `Manager`'s proxies need",
        THIS_MACHINE,
        "multiprocessing",
        (
            lambda m: _flag(m.current_process(), "authkey", b"k"),
            "m.current_process().authkey == b'k'",
        ),
    ),
    *row(
        "socket",
        "`socket.setdefaulttimeout`",
        THIS_MACHINE,
        "socket",
        (lambda m: changed(m.getdefaulttimeout, m.setdefaulttimeout, 77), "m.getdefaulttimeout()"),
    ),
    *row(
        "tempfile",
        "`tempfile.tempdir`",
        THIS_MACHINE,
        "tempfile",
        (lambda m: _flag(m, "tempdir", m.gettempdir() + "/."), "m.gettempdir()"),
    ),
    *row(
        "numpy.errstate",
        "`np.errstate` and `np.seterr`",
        EVERYWHERE,
        "numpy",
        (lambda m: m.errstate(divide="raise"), "m.geterr()"),
    ),
    *row(
        "numpy.printoptions",
        "NumPy's print options",
        EVERYWHERE,
        "numpy",
        (lambda m: m.printoptions(precision=2), "m.array([1 / 3])"),
    ),
    *row(
        "scipy.special.errstate",
        "`scipy.special.errstate`",
        EVERYWHERE,
        "scipy.special",
        (lambda m: m.errstate(singular="raise"), "m.gammaln(0)"),
    ),
    *row(
        "scipy.fft.workers",
        "`scipy.fft.set_workers`",
        EVERYWHERE,
        "scipy.fft",
        (lambda m: m.set_workers(2), "m.get_workers()"),
    ),
    *row(
        "torch.grad_mode",
        "torch's grad mode and inference mode",
        EVERYWHERE,
        "torch",
        (lambda m: m.no_grad(), "(m.ones(1, requires_grad=True) * 2).requires_grad"),
        (lambda m: m.inference_mode(), "m.ones(1).is_inference()"),
    ),
    *row(
        "torch.autocast_and_default_device",
        "torch's autocast and default device",
        EVERYWHERE,
        "torch",
        (lambda m: m.autocast("cpu"), "(m.ones(1, 1) @ m.ones(1, 1)).dtype"),
        (lambda m: m.device("meta"), "m.ones(1).device"),
    ),
    *row(
        "torch.settings",
        "torch's default dtype, deterministic algorithms, anomaly detection, float32 precision, "
        "print options and the flags of `torch.backends`",
        THIS_MACHINE,
        "torch",
        (lambda m: changed(m.get_default_dtype, m.set_default_dtype, m.float64), "m.ones(1).dtype"),
        (
            lambda m: changed(
                m.are_deterministic_algorithms_enabled, m._C._set_deterministic_algorithms, True
            ),
            "m.are_deterministic_algorithms_enabled()",
        ),
        (lambda m: m._tensor_str.printoptions(precision=1), "m.tensor([1 / 3])"),
        (lambda m: m.autograd.set_detect_anomaly(True), "m.is_anomaly_enabled()"),
        (
            lambda m: changed(
                m.get_float32_matmul_precision, m.set_float32_matmul_precision, "high"
            ),
            "m.get_float32_matmul_precision(), m.backends.cuda.matmul.allow_tf32",
        ),
        (lambda m: _flag(m.backends.cudnn, "allow_tf32", False), "m.backends.cudnn.allow_tf32"),
        (lambda m: _flag(m.backends.cudnn, "benchmark", True), "m.backends.cudnn.benchmark"),
        (
            lambda m: changed(
                m.backends.cuda.flash_sdp_enabled, m.backends.cuda.enable_flash_sdp, False
            ),
            "m.backends.cuda.flash_sdp_enabled()",
        ),
    ),
    *row(
        "torch.modes",
        "`torch.set_flush_denormal`",
        EVERYWHERE,
        "torch",
        (_flush_denormal, "m.tensor([1], dtype=m.int64).view(m.float64).mul(2).view(m.int64)"),
    ),
    *row(
        "torch.modes",
        "torch's function and dispatch modes, such as `FlopCounterMode`, and `saved_tensors_hooks`",
        THREADS,
        "torch",
        (_function_mode, "m.ones(1)"),
        (_dispatch_mode, "m.ones(1).tolist()"),
        (_saved_hooks, "m.autograd.grad((x := m.ones((), requires_grad=True)) * x, x)"),
    ),
    *row(
        "torch.profiler",
        "A running `torch.profiler.profile()`",
        NOWHERE,
        "torch",
        (lambda m: m.profiler.profile(), "m.autograd._profiler_enabled()"),
    ),
    *row(
        "jax.blocks",
        "JAX's `with` blocks, such as `jax.default_matmul_precision`",
        EVERYWHERE,
        "jax",
        (lambda m: m.numpy_rank_promotion("raise"), "m.numpy.ones((1, 1)) + m.numpy.ones(1)"),
        (lambda m: m.disable_jit(), "m.jit(lambda x: isinstance(x, m.core.Tracer))(1)"),
        (lambda m: m.default_device(m.devices("cpu")[0]), "m.config.jax_default_device"),
    ),
    *row(
        "jax.config",
        "`jax.config.update`",
        THIS_MACHINE,
        "jax",
        (
            lambda m: changed(
                lambda: m.config.jax_enable_x64,
                lambda v: m.config.update("jax_enable_x64", v),
                True,
            ),
            "m.numpy.ones(1).dtype",
        ),
    ),
    *row(
        "pandas.options",
        "`pd.set_option` and `pd.option_context`",
        THIS_MACHINE,
        "pandas",
        (lambda m: m.option_context("display.precision", 2), "m.Series([1 / 3])"),
        (lambda m: m.option_context("display.float_format", lambda x: "x"), "m.Series([1 / 3])"),
    ),
    *row(
        "polars.Config",
        "`pl.Config`",
        THIS_MACHINE,
        "polars",
        (lambda m: m.Config(tbl_rows=2), "m.DataFrame({'a': range(9)})"),
        (lambda m: m.Config(float_precision=1), "m.Series([1 / 3])"),
    ),
    *row(
        "xarray.options",
        "`xr.set_options`",
        THIS_MACHINE,
        "xarray",
        (lambda m: m.set_options(arithmetic_join="exact"), "m.get_options()['arithmetic_join']"),
    ),
    *row(
        "dask.config",
        "`dask.config.set`, except `pool` and the `distributed` section",
        THIS_MACHINE,
        "dask",
        (lambda m: m.config.set({"shop.rows.most": 5}), "m.config.get('shop', None)"),
    ),
    *row(
        "sklearn.config",
        "`sklearn.config_context` and `set_config`",
        EVERYWHERE,
        "sklearn",
        (
            lambda m: m.config_context(assume_finite=True),
            "load('sklearn.utils').check_array([[float('nan')]])",
        ),
    ),
    *row(
        "joblib.parallel_config",
        "`joblib.parallel_config`",
        EVERYWHERE,
        "joblib",
        (
            lambda m: m.parallel_config("threading", n_jobs=3),
            "(p := m.Parallel()).n_jobs, type(p._backend), p([m.delayed(abs)(-1)])",
        ),
    ),
    *row(
        "matplotlib.rcParams",
        "Matplotlib's `rcParams`, and a back end that writes files",
        THIS_MACHINE,
        "matplotlib",
        (lambda m: m.rc_context({"figure.figsize": (2, 3)}), "m.rcParams['figure.figsize']"),
    ),
    *row(
        "PIL.Image.MAX_IMAGE_PIXELS",
        "Pillow's limit on an image's size",
        THIS_MACHINE,
        "PIL.Image",
        (lambda m: _flag(m, "MAX_IMAGE_PIXELS", 4), "m.new('L', (9, 9)).crop((0, 0, 8, 8)).size"),
    ),
    *row(
        "PIL.ImageFile.LOAD_TRUNCATED_IMAGES",
        "Whether Pillow reads truncated files",
        THIS_MACHINE,
        "PIL.ImageFile",
        (lambda m: _flag(m, "LOAD_TRUNCATED_IMAGES", True), "m.LOAD_TRUNCATED_IMAGES"),
    ),
    *row(
        "django.language",
        "Django's `translation.override` and `activate`",
        EVERYWHERE,
        "django.utils.translation",
        (lambda m: m.override("de"), "m.get_language(), m.gettext('January')"),
        (lambda m: m.override(None), "m.get_language(), m.gettext('January')"),
    ),
    *row(
        "django.timezone",
        "Django's `timezone.override` and `activate`",
        EVERYWHERE,
        "django.utils.timezone",
        (lambda m: m.override("Asia/Tokyo"), "m.get_current_timezone_name()"),
    ),
    *row(
        "django.script_prefix",
        "Django's `set_script_prefix`",
        EVERYWHERE,
        "django.urls",
        (
            lambda m: changed(m.get_script_prefix, m.set_script_prefix, "/shop/"),
            "m.get_script_prefix()",
        ),
    ),
    *row(
        "django.urlconf",
        "Django's `set_urlconf`",
        EVERYWHERE,
        "django.urls",
        (lambda m: changed(m.get_urlconf, m.set_urlconf, "shop.urls"), "m.get_urlconf()"),
    ),
    *row(
        "django.settings",
        "Django's settings, with `override_settings`",
        THIS_MACHINE,
        "django.test",
        (
            lambda m: m.override_settings(TIME_ZONE="Europe/Oslo"),
            "load('django.utils.timezone').get_default_timezone_name()",
        ),
        (lambda m: m.override_settings(SHOP="open"), "load('django.conf').settings.SHOP"),
    ),
    *row(
        "Django's database connections",
        "Django's database connections and their transactions",
        NOWHERE,
        "django.db.transaction",
        (lambda m: m.atomic(), "m.get_connection().in_atomic_block"),
    ),
    *row(
        "support.asgi_locals.request",
        "Any other asgiref `Local`, under its own name",
        EVERYWHERE,
        "support.asgi_locals",
        (lambda m: m.holding(m.request), "m.request.user"),
    ),
    *row(
        "flask.request_ctx",
        "Flask's `request`, `g` and `current_app`",
        THREADS,
        "flask",
        (_request, "m.request.path, m.current_app.name"),
    ),
    *row(
        "SQLAlchemy's scoped_session",
        "The session of a `scoped_session`",
        NOWHERE,
        "sqlalchemy.orm",
        (_session, "load('support.state_cases').SESSIONS[0]().info['user']"),
    ),
    *row(
        "loguru.contextualize",
        "loguru's `logger.contextualize`",
        EVERYWHERE,
        "loguru",
        (lambda m: m.logger.contextualize(job="j7"), "m._logger.context.get()"),
    ),
    *row(
        "structlog.contextvars[job]",
        "structlog's bound variables, each under its key",
        EVERYWHERE,
        "structlog.contextvars",
        (lambda m: m.bound_contextvars(job="j7"), "m.get_contextvars()"),
    ),
    *row(
        "opentelemetry.context",
        "OpenTelemetry's span and baggage",
        EVERYWHERE,
        "opentelemetry.trace",
        (_span, "m.get_current_span().get_span_context().span_id"),
        (_span, "load('opentelemetry.baggage').get_baggage('tenant')"),
    ),
    *row(
        "sentry.isolation_scope",
        "The tags, user, extras and trace of Sentry's request",
        EVERYWHERE,
        "sentry_sdk",
        (lambda m: _sentry(m.isolation_scope()), "m.Scope.get_isolation_scope()._tags"),
    ),
    *row(
        "sentry.current_scope",
        "The same for `sentry_sdk.new_scope`",
        EVERYWHERE,
        "sentry_sdk",
        (lambda m: _sentry(m.new_scope()), "m.Scope.get_current_scope()._tags"),
    ),
]


def table():
    lines = ["| state | name in `explain` | thread | process | cluster |", "|---|---|---|---|---|"]
    for case in CASES:
        marks = ["yes" if to in case.reaches else "no" for to in ("thread", "process", "cluster")]
        name = "" if "under its" in case.what else f"`{case.name}`"
        lines.append(f"| {' | '.join([case.what, name, *marks])} |".replace("|  |", "| |"))
    return "\n".join(dict.fromkeys(lines))


if __name__ == "__main__":
    print(table())
