"""The in-process exchange, where the trainer and one worker alternate on the same thread and device."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial

from dynsc.exchange.messages import Result, Task
from dynsc.exchange.protocol import MAX_TASKS_IN_FLIGHT, TaskHandler, start_task
from dynsc.runs.status import QueueStatus


class DeferredFuture(Future[Result]):
    """A future that runs its function on the thread that first calls `result`."""

    def __init__(self, function: Callable[[], Result]) -> None:
        super().__init__()
        self._function = function

    def result(self, timeout: float | None = None) -> Result:
        if not self.done():
            self.set_result(self._function())
        return super().result(timeout)


class LocalExchange:
    """A task starts when its result is requested, or while the previous task of its submission is scored."""

    def __init__(self, worker: TaskHandler) -> None:
        self._worker, self._queued_count, self._running_count = worker, 0, 0

    def submit(self, tasks: Sequence[Task]) -> Sequence[Future[Result]]:
        self._queued_count += len(tasks)
        started: dict[int, Future[Result]] = {}
        return [DeferredFuture(partial(self._run_task, tasks, started, index)) for index in range(len(tasks))]

    def get_queue_status(self) -> QueueStatus:
        return QueueStatus(workers=1, queued=self._queued_count, running=self._running_count)

    def _run_task(self, tasks: Sequence[Task], started: dict[int, Future[Result]], index: int) -> Result:
        """Return the result of `tasks[index]`. `started` has the futures of this submission, by index."""
        for next_index in range(index, min(index + MAX_TASKS_IN_FLIGHT, len(tasks))):
            if index in started and started[index].done():
                break
            if next_index not in started:
                self._queued_count, self._running_count = self._queued_count - 1, self._running_count + 1
                started[next_index] = start_task(self._worker, tasks[next_index])
        wait([started[index]])
        self._running_count -= 1
        return started[index].result()
