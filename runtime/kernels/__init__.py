"""Operators, their kernels, and the dispatch keys that choose a kernel for each call."""

from towline.kernels import fallbacks
from towline.kernels.arrays import register_array_type
from towline.kernels.functions import KernelFunction
from towline.kernels.keys import DispatchError, DispatchKey, DispatchKeySet
from towline.kernels.operators import Operator, define_op, register_fallback
from towline.kernels.symbols import MetaArray, SymInt

__all__ = [
    "DispatchError",
    "DispatchKey",
    "DispatchKeySet",
    "KernelFunction",
    "MetaArray",
    "Operator",
    "SymInt",
    "define_op",
    "register_array_type",
    "register_fallback",
]

fallbacks.install()
