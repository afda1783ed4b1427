"""Operators that a worker process can import."""

import os

from towline.kernels import DispatchKey, define_op


@define_op
def scale(x, factor=2): ...


@scale.impl(DispatchKey.CPU)
def _(x, factor):
    return x * factor


@define_op
def pid(): ...


pid.impl(DispatchKey.CPU, os.getpid)


def scale_within(x):
    return scale(x)
