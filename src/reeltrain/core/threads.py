"""Prefetching in threads."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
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


def side_by_side(work: Callable[[Input], Output], inputs: Iterable[Input], workers: int) -> list[Output]:
    """Like `map`, for long work that may be abandoned: unlike a pool's threads, these do not hold up Ctrl-C."""
    tasks = [(value, Future[Output]()) for value in inputs]
    waiting = deque(tasks)

    def serve() -> None:
        with suppress(IndexError):
            while True:
                value, result = waiting.popleft()
                try:
                    result.set_result(work(value))
                except BaseException as error:  # noqa: BLE001  (the caller raises it)
                    result.set_exception(error)

    for _ in tasks[:workers]:
        threading.Thread(target=serve, name="reeltrain", daemon=True).start()
    try:
        return [result.result() for _, result in tasks]
    finally:
        waiting.clear()
