"""What towline knows of other libraries' state: one file for each library.

A library's file is imported after the application has imported that library, so the application
pays for no library that it does not use. Its `activate()` checks each private name that it uses. A
file that serves several modules has `activate_module(name)` instead.
"""

import importlib
from functools import partial

from towline.guards.context import compatibility, libraries

_SETTINGS = "its settings will not reach other processes"
_MODULES = "_csv", "_socket", "calendar", "gettext", "multiprocessing", "tempfile"

# By the module that is waited for: its file, the module with its version, and a failure's cost.
_EVERY_TASK = {
    "asgiref.local": ("asgiref", "asgiref", "its `Local`s will not reach tasks"),
    "cupy": ("cupy", "cupy", "its device and streams will not reach tasks"),
    "decimal": ("decimal", "decimal", "tasks will share their caller's decimal context"),
    "distributed": ("distributed", "dask", "tasks will take their caller's client for their own"),
    "jax": ("jax", "jax", "its options will not reach tasks"),
    "joblib": ("joblib", "joblib", "its `parallel_config` will not reach tasks"),
    "numpy": ("numpy", "numpy", "its `errstate` will not reach tasks"),
    "scipy.fft": ("scipy", "scipy", "its `set_workers` will not reach tasks"),
    "scipy.special": ("scipy", "scipy", "its `errstate` will not reach tasks"),
    "sentry_sdk": ("sentry", "sentry_sdk", "tasks will share their caller's scopes"),
    "sklearn": ("sklearn", "sklearn", "its configuration will not reach tasks"),
    "sniffio": ("sniffio", "sniffio", "tasks will take their caller's event loop for their own"),
    "torch": ("torch", "torch", "its grad mode, autocast and devices will not reach tasks"),
    "trio": ("trio", "trio", "guards will leak into its other tasks"),
}
_OTHER_PROCESSES = {
    "os": ("stdlib", "os", "the environment will not reach other processes"),
    **{name: ("stdlib", "os", f"{name}'s settings will not reach workers") for name in _MODULES},
    "IPython.extensions.deduperreload.deduperreload": (
        "ipython",
        "IPython",
        "workers may run old code after `%autoreload`",
    ),
    "PIL.Image": ("pillow", "PIL", _SETTINGS),
    "PIL.ImageFile": ("pillow", "PIL", _SETTINGS),
    "dask": ("dask", "dask", _SETTINGS),
    "django.apps": ("django_apps", "django", "workers will not load its apps"),
    "django.conf": ("django", "django", "its settings and language will not reach other processes"),
    "ipykernel": ("ipykernel", "ipykernel", "its variables will be named in warnings"),
    "loguru": ("loguru", "loguru", compatibility.LOGURU),
    "matplotlib": ("matplotlib", "matplotlib", _SETTINGS),
    "opentelemetry.context": (
        "opentelemetry",
        "opentelemetry.version",
        "its span will not reach other processes",
    ),
    "opentelemetry.sdk.trace": ("opentelemetry_sdk", "opentelemetry.version", compatibility.SPANS),
    "pandas": ("pandas", "pandas", _SETTINGS),
    "polars": ("polars", "polars", _SETTINGS),
    "structlog.contextvars": (
        "structlog",
        "structlog",
        "its bound variables will not reach other processes",
    ),
    "torch.utils._config_module": ("torch_compile", "torch", _SETTINGS),
    "xarray": ("xarray", "xarray", _SETTINGS),
}
_WITH_SETTINGS = """
    PIL.Image PIL.ImageFile dask decimal django.conf jax matplotlib numpy pandas polars
    scipy.special sentry_sdk torch xarray
"""
# What `keep_local` accepts, also before the library has been imported.
_NAMES = """
    PIL.Image.MAX_IMAGE_PIXELS PIL.ImageFile.LOAD_TRUNCATED_IMAGES calendar csv cuda.device
    cupy.settings dask.config decimal.DefaultContext decimal.context django.apps django.language
    django.script_prefix django.settings django.timezone django.urlconf environ flask.app_ctx
    flask.request_ctx gettext jax.blocks jax.config joblib.parallel_config loguru.contextualize
    matplotlib.rcParams multiprocessing numpy.errstate numpy.printoptions opentelemetry.context
    pandas.options polars.Config python reloads scipy.fft.workers scipy.special.errstate
    sentry.current_scope sentry.isolation_scope sentry.logging sklearn.config socket tempfile
    torch.autocast_and_default_device torch.grad_mode torch.modes torch.settings xarray.options
"""

# For `explain`, by the module that has it: state that no task gets, and why.
NO_CARRIER = {
    "django.db": (
        "Django's database connections",
        "a task uses its worker's, outside your transaction",
    ),
    "sqlalchemy.orm": (
        "SQLAlchemy's scoped_session",
        "a task gets its worker's session, which the next task gets too",
    ),
    "torch": ("torch.profiler", "torch has no way to pass a running profile on"),
}


def register() -> None:
    libraries.names.update(_NAMES.split())
    libraries.with_settings += "os", *_MODULES, *_WITH_SETTINGS.split()
    for module, details in _EVERY_TASK.items():
        libraries.dormant[module] = partial(_activate, module, *details)
    for module, details in _OTHER_PROCESSES.items():
        libraries.dormant_until_export[module] = partial(_activate, module, *details)
    libraries.dormant[libraries.AT_FIRST_LAUNCH] = _look_up_entry_points


def _activate(module: str, file: str, versioned: str, loss: str) -> None:
    with compatibility.checking(versioned, loss):
        integration = importlib.import_module(f".{file}", __name__)
        if hasattr(integration, "activate_module"):
            integration.activate_module(module)
        else:
            integration.activate()


def _look_up_entry_points() -> None:
    from towline.guards.context import entry_points

    entry_points.look_up()
