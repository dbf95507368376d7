"""The interface between the trainer and the rollout workers."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol

from dynsc.exchange.messages import Result, Task
from dynsc.runs.status import QueueStatus

TaskHandler = Callable[[Task], Result | Future[Result]]
"""A worker. If it returns a future, it is given its next task while that future is pending."""
MAX_TASKS_IN_FLIGHT = 2
"""Per worker: one task is sampled while the previous one is scored. This bounds its memory."""


class Exchange(Protocol):
    def submit(self, tasks: Sequence[Task]) -> Sequence[Future[Result]]:
        """Queue `tasks` without blocking, and return one future for each. Wait with `Future.result`."""

    def get_queue_status(self) -> QueueStatus:
        """Return the current queue status. It is thread-safe and never blocks."""


def start_task(handler: TaskHandler, task: Task) -> Future[Result]:
    """Call `handler`, and return its result or its exception as a future."""
    future: Future[Result] = Future()
    try:
        outcome = handler(task)
    except Exception as error:
        future.set_exception(error)
        return future
    if isinstance(outcome, Future):
        return outcome
    future.set_result(outcome)
    return future
