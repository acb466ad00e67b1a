"""Prefetching in threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Input = TypeVar("Input")
Output = TypeVar("Output")


def prefetch(work: Callable[[Input], Output], inputs: Iterable[Input], workers: int) -> Generator[Output, None, None]:
    """Like `map`, but computes a bounded number of results ahead. With 0 workers it uses no threads."""
    if workers == 0:
        yield from map(work, inputs)
        return
    remaining = iter(inputs)
    pool = ThreadPoolExecutor(workers, thread_name_prefix="reeltrain")
    try:
        ahead: deque[Future[Output]] = deque(pool.submit(work, value) for value in islice(remaining, workers + 1))
        while ahead:
            result = ahead.popleft().result()
            ahead.extend(pool.submit(work, value) for value in islice(remaining, 1))
            yield result
    finally:
        pool.shutdown(cancel_futures=True)
