"""Long work as a generator, which pauses so that its caller can attend to other things."""

from collections.abc import Callable, Generator, Iterable, Iterator
from heapq import merge
from itertools import islice
from typing import Any, TypeVar

T = TypeVar("T")
Steps = Generator[None, None, T]


def finish(steps: Steps[T]) -> T:
    """For a caller that has nothing else to do between the steps."""
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        result: T = stop.value
        return result


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


def sorting(items: Iterable[T], key: Callable[[T], Any], per_step: int) -> Steps[list[T]]:
    runs, merged = list[list[T]](), list[T]()
    for some in batches(items, per_step):
        runs.append(sorted(some, key=key))
        yield
    for some in batches(merge(*runs, key=key), 2_000):
        merged += some
        yield
    return merged
