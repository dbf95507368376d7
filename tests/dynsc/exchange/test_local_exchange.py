"""The order in which the in-process exchange starts tasks. Strings stand in for tasks and results."""

from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from dynsc.exchange.local import LocalExchange
from dynsc.runs.status import QueueStatus
from tests.support.waiting import wait_until


def test_synchronous_worker_runs_only_the_requested_task():
    started = []
    futures = LocalExchange(lambda task: started.append(task) or task.upper()).submit("abc")
    assert started == []
    assert [futures[1].result(), futures[1].result()] == ["B", "B"] and started == ["b"]


def test_one_task_of_the_same_submission_starts_while_the_previous_is_pending():
    started = {}
    exchange = LocalExchange(lambda task: started.setdefault(task, Future()))
    first, _ = exchange.submit("abc"), exchange.submit("d")
    with ThreadPoolExecutor(1) as trainer:
        results = trainer.submit(lambda: [future.result() for future in first])
        for task, expected in (("a", "ab"), ("b", "abc"), ("c", "abc")):
            wait_until(lambda expected=expected: len(started) >= len(expected))
            observed = "".join(started)
            started[task].set_result(task.upper())
            assert observed == expected
    assert results.result() == list("ABC") and list(started) == list("abc")
    assert exchange.get_queue_status() == QueueStatus(workers=1, queued=1, running=0)


def test_error_of_the_next_task_preserves_the_previous_result():
    scoring = Future()

    def start_task(task):
        if task == "a":
            return scoring
        scoring.set_result("A")
        raise MemoryError(task)

    first, second = LocalExchange(start_task).submit("ab")
    assert first.result() == "A"
    with pytest.raises(MemoryError, match="b"):
        second.result()
