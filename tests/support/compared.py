"""What the libraries in the README's table are given to run."""

import logging
import os

from support import work


def request():
    return work.request.get()


def is_grad_enabled():
    import torch

    return torch.is_grad_enabled()


def warn():
    logging.getLogger("compared").warning("from the work")


def pid():
    return os.getpid()


def crash():
    os._exit(1)


def hold(gate):
    try:
        gate.hold(os.getpid())
    except KeyboardInterrupt:  # which is how Ray cancels
        gate.mark("stopped")
        raise
    gate.mark("ended")


def places(gate):
    yield work.where()
    while not gate.is_open():
        yield None
