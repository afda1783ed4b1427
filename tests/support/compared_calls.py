"""Comparing a fused call with a plain one: the results, and the arguments afterwards."""

import re

import numpy as np

from towline import fuse
from towline.containers import leaves


def copies(args):
    return [arg.copy("K") if isinstance(arg, np.ndarray) else arg for arg in args]


def assert_same_call(fused, fn, *args, rtol=0):
    ours, theirs = copies(args), copies(args)
    with np.errstate(all="ignore"):
        pairs = zip(leaves([fused(*ours), ours]), leaves([fn(*theirs), theirs]), strict=True)
    for got, expected in pairs:
        assert type(got) is type(expected)
        if rtol and np.result_type(expected).kind == "f":
            np.testing.assert_allclose(got, expected, rtol, strict=True)
        else:
            np.testing.assert_array_equal(got, expected, strict=True)


def all_fused(fn, *args, rtol=0):
    """Check the answer, and that kernels did all the work. Returns the fused function."""
    fused = fuse(fn, strict=True)
    assert_same_call(fused, fn, *args, rtol=rtol)
    assert not re.search("not fused|unfused", text := fused.explain(*copies(args))), text[:400]
    return fused


def count_segments(fused, *args):
    return len(re.findall("^segment", fused.explain(*copies(args)), re.M))
