"""Processing many items: prefetching in threads, sharding over ranks, and reporting progress."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

MAX_STATUS_UPDATES = 100


def prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int, depth: int
) -> Generator[Result]:
    """Yield `function(item)` for each item in order, computing at most `depth` results in advance."""
    pool = ThreadPoolExecutor(thread_count)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def order_shard_first[Item](items: Sequence[Item], rank: int, world_size: int) -> list[Item]:
    """Return the shard of `rank`, followed by all other items in reverse.

    For work that is cached on disk, this order divides it among the ranks without synchronization.
    """
    other_items = [item for index, item in enumerate(items) if index % world_size != rank]
    return [*items[rank::world_size], *reversed(other_items)]


def report_progress[Item](
    items: Sequence[Item], activity: str, set_status: Callable[[str], None]
) -> Iterator[Item]:
    """Yield `items`, periodically passing `activity` and the completed count to `set_status`."""
    for index, item in enumerate(items):
        if index % max(len(items) // MAX_STATUS_UPDATES, 10) == 0:
            set_status(f"{activity}: {index:,} of {len(items):,}")
        yield item
