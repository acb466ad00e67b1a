"""Work in threads."""

import threading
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


def in_background(work: Callable[[], Output]) -> Future[Output]:
    """Runs `work` on a daemon thread. Python would wait at exit for an executor's, and so for a store that hangs."""
    result = Future[Output]()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:  # noqa: BLE001  (whoever waits gets it)
            result.set_exception(error)

    threading.Thread(target=run, name="reeltrain", daemon=True).start()
    return result


def side_by_side(work: Callable[[Input], Output], inputs: Iterable[Input], workers: int = 4) -> list[Output]:
    """Like `map`, for long work. A failure is raised once the work in flight has ended, and Ctrl-C at once."""
    waiting, results = deque(enumerate(inputs)), dict[int, Output]()

    def serve() -> None:
        try:
            while True:
                try:
                    number, value = waiting.popleft()
                except IndexError:
                    return
                results[number] = work(value)
        finally:
            waiting.clear()

    try:
        threads = [in_background(serve) for _ in range(min(workers, len(waiting)))]
        if failures := [error for thread in threads if (error := thread.exception())]:
            raise failures[0]
    finally:
        waiting.clear()
    return [results[number] for number in sorted(results)]
