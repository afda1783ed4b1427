"""A library that keeps its state in a thread-local, with a carrier for it."""

import threading

import towline

_local = threading.local()


def get_tenant():
    return getattr(_local, "tenant", None)


def set_tenant(value):
    _local.tenant = value


towline.register_state("support.tenant", get_tenant, set_tenant)
