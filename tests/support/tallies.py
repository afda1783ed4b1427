"""Registries and hooks that worker processes import."""

import functools
import os
from collections import Counter

from towline import ThreadDataRegistry

words = ThreadDataRegistry(Counter)
table = {"hits": ThreadDataRegistry(int), "misses": ThreadDataRegistry(int)}
model = ThreadDataRegistry(lambda: (os.getpid(), os.urandom(8)), fold=False)


class Holder:
    seen = ThreadDataRegistry(int)


def counted(fn):
    calls = ThreadDataRegistry(int)

    @functools.wraps(fn)
    def wrapper(*args):
        calls.add(1)
        return fn(*args)

    wrapper.total = lambda: calls.total()
    return wrapper


@counted
def count_everywhere(word):
    words.get()[word] += 1
    table["hits"].add(1)
    table["misses"].add(2)
    Holder.seen.add(3)


def totals():
    numbers = table["hits"], table["misses"], Holder.seen, count_everywhere
    return [words.total()["a"], *(each.total() for each in numbers)]


def use_model(_):
    return model.get()
