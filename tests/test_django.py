"""A real Django project, whose workers are given no initializer."""

import contextlib
import http.client
import socket
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import state_cases, work
from support.sync import PATIENCE

import towline

pytest.importorskip("django")

PROJECT = {
    "site_settings.py": """
        import threading

        SECRET_KEY, ALLOWED_HOSTS, ROOT_URLCONF = "test", ["127.0.0.1"], "shop.views"
        INSTALLED_APPS = ["django.contrib.contenttypes", "django.contrib.auth", "shop"]
        MIDDLEWARE = ["django.middleware.locale.LocaleMiddleware"]
        DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db"}}
        DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
        USE_TZ, TIME_ZONE, CANNOT_BE_PICKLED = True, "UTC", threading.Lock()
    """,
    "site_asgi.py": """
        import logging
        from django.core.asgi import get_asgi_application
        from django.utils import translation
        from loguru import logger

        def stamp(record):
            record.language = translation.get_language()
            return True

        application = get_asgi_application()
        logger.remove()
        logger.add("loguru.log", format="{message} {extra[zone]}")
        handler = logging.FileHandler("logging.log")
        handler.addFilter(stamp)
        handler.setFormatter(logging.Formatter("%(message)s %(language)s"))
        logging.getLogger("shop").addHandler(handler)
    """,
    "helpers.py": """
        from django.contrib.auth import get_user_model
        from django.dispatch import Signal

        priced = Signal()

        def price():
            return [answer for _, answer in priced.send(None, price=100)]
    """,
    "reports.py": """
        from shop.models import Order
        from helpers import price as _price

        def price():
            return _price()
    """,
    "shop/__init__.py": "",
    "shop/apps.py": """
        from django.apps import AppConfig

        class Shop(AppConfig):
            name = "shop"

            def ready(self):
                from helpers import priced
                from reports import price
                from shop.tasks import format_date  # as an app's signal handlers do

                priced.connect(lambda price, **_: price - 10, weak=False)
    """,
    "shop/models.py": """
        from django.db import models

        class Order(models.Model):
            pass
    """,
    "shop/tasks.py": """
        import datetime, logging, os
        from django.utils import formats, timezone
        from loguru import logger
        from shop.models import Order

        def format_date(number):
            logger.info("formatting {}", number)
            logging.getLogger("shop").warning("formatting %s", number)
            moment = datetime.datetime(2030, 3, 1, 23, 30, tzinfo=datetime.UTC)
            return formats.date_format(timezone.localtime(moment), "l j F H:i"), os.getpid()
    """,
    "shop/views.py": """
        import os, towline
        from django.http import HttpResponse
        from django.urls import path
        from django.utils import timezone
        from loguru import logger
        from shop.tasks import format_date

        launch = towline.launch.options(on="process")

        def answer(text, pid):
            assert pid != os.getpid()
            return HttpResponse(text)

        async def asynchronous(request, number, zone):
            with timezone.override(zone), logger.contextualize(zone=zone):
                return answer(*await launch(format_date, number))

        def plain(request, number, zone):
            with timezone.override(zone), logger.contextualize(zone=zone):
                return answer(*launch(format_date, number).result())

        urlpatterns = [
            path("0/<int:number>/<path:zone>", asynchronous),
            path("1/<int:number>/<path:zone>", plain),
        ]
    """,
}
ANSWERS = [
    ("de", "Asia/Tokyo", "Samstag 2 März 08:30"),
    ("fr", "America/New_York", "vendredi 1 mars 18:30"),
    ("en", "Europe/Oslo", "Saturday 2 March 00:30"),
]


@pytest.fixture
def project(tmp_path, monkeypatch):
    pytest.importorskip("loguru")
    (tmp_path / "shop").mkdir()
    for name, source in PROJECT.items():
        (tmp_path / name).write_text(textwrap.dedent(source))
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "site_settings")
    return tmp_path


def test_concurrent_requests_each_get_their_own_language_and_time_zone(project):
    pytest.importorskip("uvicorn")

    def get(number):
        language, zone, _ = ANSWERS[number % 3]
        connection = http.client.HTTPConnection(*address, timeout=3 * PATIENCE)
        path = f"/{number % 2}/{number}/{zone}"
        connection.request("GET", path, headers={"Accept-Language": language})
        with connection.getresponse() as response:
            text = response.read().decode()
        connection.close()
        return text

    with socket.create_server(("127.0.0.1", 0)) as listener, (project / "err").open("w") as errors:
        address, fd = listener.getsockname(), listener.fileno()
        command = ["uvicorn", "site_asgi:application", "--fd", str(fd), "--log-level", "warning"]
        server = subprocess.Popen(
            [sys.executable, "-m", *command], cwd=project, pass_fds=[fd], stderr=errors
        )
    try:
        with ThreadPoolExecutor(12) as clients:
            answers = list(clients.map(get, range(60)))
    finally:
        server.terminate()
        server.wait(PATIENCE)
    assert (project / "err").read_text() == ""
    assert answers == [ANSWERS[number % 3][2] for number in range(60)]
    for name, column in ("logging.log", 0), ("loguru.log", 1):
        lines = [f"formatting {number} {ANSWERS[number % 3][column]}" for number in range(60)]
        assert sorted((project / name).read_text().splitlines()) == sorted(lines)


def test_a_worker_loads_django_when_a_task_needs_it_and_follows_the_test_database(project, script):
    done = script("""
        import sys, django, towline
        from django.db import connection

        def database():
            from shop.models import Order
            from django.db import connection

            with connection.cursor() as cursor:
                return cursor.execute("pragma database_list").fetchone()[2].rpartition("/")[2]

        django.setup()
        with towline.ProcessPool(1) as pool:
            print(pool.submit(lambda: "django" in sys.modules).result())
            print(pool.submit(database).result())
            connection.settings_dict["NAME"] = "test.db"  # as Django's test runner does
            print(pool.submit(database).result())
    """)
    assert (done.stdout, done.stderr) == ("False\nshop.db\ntest.db\n", "")


FIRST_TASKS = {
    "a helper that an app imports": "helpers.price",
    "one that also imports a model": "reports.price",
    "an import in the task": "lambda: __import__('reports').price()",
    "one of Django's own apps": "lambda: hashers.make_password and __import__('helpers').price()",
}


@pytest.mark.parametrize("initializer", [None, "reports.price"])
@pytest.mark.parametrize("task", FIRST_TASKS.values(), ids=list(FIRST_TASKS))
def test_the_apps_are_ready_whatever_a_worker_imports_first(project, script, task, initializer):
    done = script(f"""
        import django, towline

        django.setup()
        import helpers, reports
        from django.contrib.auth import hashers

        with towline.ProcessPool(1, initializer={initializer}) as pool:
            print(pool.submit({task}).result())
    """)
    assert (done.stdout, done.stderr) == ("[90]\n", "")


def test_overrides_and_djangos_proxies_cause_no_warning(project, script):
    done = script("""
        import django, towline
        from django.conf import settings
        from django.core.cache import cache
        from django.db import connection
        from django.test import override_settings
        from django.utils import translation

        def job():
            name = connection.settings_dict["NAME"]
            return cache.get("key"), name, settings.LANGUAGE_CODE, hasattr(settings, "USE_TZ")

        django.setup()
        translation.activate("de"), cache.set("key", 1)
        caches = {"default": {"BACKEND": "django.core.cache.backends.dummy.DummyCache"}}
        launch = towline.launch.options(on="process")
        with override_settings(LANGUAGE_CODE="fr", CACHES=caches):
            del settings.USE_TZ
            assert launch(job).result() == job() == (None, "shop.db", "fr", False)
        print(*launch(job).result())
    """)
    assert (done.stdout, done.stderr) == ("None shop.db en-us True\n", "")


@pytest.mark.parametrize("in_request", [True, False])
async def test_a_sync_view_may_wait_for_a_task_that_calls_sync_to_async(in_request):
    from asgiref.sync import ThreadSensitiveContext, sync_to_async

    async def job():
        return await sync_to_async(abs)(-1)

    async with ThreadSensitiveContext() if in_request else contextlib.nullcontext():
        assert await sync_to_async(work.call)("thread", job) == 1


@pytest.mark.parametrize("how", ["import", "initializer", "django.setup", "nothing"])
def test_a_worker_may_configure_django_itself(script, tmp_path, monkeypatch, how):
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE", raising=False)
    (tmp_path / "app.py").write_text(
        "import django\n"
        "from django.conf import settings\n"
        "from django.utils import translation\n"
        "def set_up(shop='first'): settings.configure(SHOP=shop); django.setup()\n"
        "def job(): return settings.SHOP, translation.gettext('May')\n"
        + "set_up()\n"
        * (how == "import")
    )
    options = {"initializer": "app.set_up, initargs=['own']", "django.setup": "django.setup"}
    done = script(f"""
        import app, django, towline
        from django.utils import translation

        {"" if how == "import" else "app.set_up()"}
        app.settings.SHOP = "later"
        with towline.ProcessPool(1, initializer={options.get(how)}) as pool:
            with translation.override("de"):
                print(*pool.submit(app.job).result())
    """)
    assert (done.stdout, done.stderr) == (f"{'own' if how == 'initializer' else 'later'} Mai\n", "")


async def test_a_thread_critical_local_stays_behind_and_explain_says_so(pool):
    from support import asgi_locals

    def read():
        from support import asgi_locals

        return [
            getattr(each, "user", None) for each in (asgi_locals.request, asgi_locals.connection)
        ]

    with asgi_locals.holding(asgi_locals.request), asgi_locals.holding(asgi_locals.connection):
        assert await towline.launch.options(on=pool)(read) == ["ann", None]
        travels, _, stays = towline.explain(pool).partition("Stays:")
    assert "support.asgi_locals.request: " in travels and "Local with 'user': " in stays
    assert "asgiref.local" not in travels + stays


def test_what_a_task_activates_reaches_neither_its_caller_nor_the_next_task(make_pool):
    from django.utils import timezone

    def job():
        from django.utils import timezone

        before = timezone.get_current_timezone_name()
        timezone.activate("Europe/Oslo")
        return before

    state_cases.set_up_django()
    pool = make_pool()
    with timezone.override("Asia/Tokyo"):
        assert [work.call(pool, job), work.call(pool, job), job()] == ["Asia/Tokyo"] * 3
    assert work.call(pool, job) == "UTC"


def test_a_scripts_own_local_travels(script):
    done = script("""
        import towline
        from asgiref.local import Local

        state = Local()
        for state.user in "ann", "bob":
            print(towline.launch.options(on="process")(lambda: state.user).result())
    """)
    assert (done.stdout, done.stderr) == ("ann\nbob\n", "")
