"""A real Dask cluster of processes, on loopback."""

import contextlib
import logging

import pytest


def settings(workers=2, threads=1):
    return {
        "n_workers": workers,
        "threads_per_worker": threads,
        "protocol": "tcp://",
        "host": "127.0.0.1",
        "dashboard_address": None,
        "worker_dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False},
        "silence_logs": logging.CRITICAL,
    }


@contextlib.contextmanager
def client(workers=2, threads=1, **options):
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(**settings(workers, threads), **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as made,
    ):
        yield made
