"""The trainer's side of the Redis exchange.

The trainer holds the unfinished tasks, and Redis only a copy. Tasks are idempotent, so every fault is handled
by resubmission: of one task if its worker fails, and of all if the connection or a stream is lost.
"""

import itertools
import logging
import math
import os
import shlex
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from redis import RedisError

from dynsc.errors import DynscError
from dynsc.exchange.messages import Result, Task
from dynsc.exchange.redis.channel import (
    CONSUMER_GROUP,
    HEARTBEAT_SECONDS,
    RESULT_ADAPTER,
    TASK_ADAPTER,
    Channel,
    DiscoveryFile,
    Reply,
)
from dynsc.exchange.redis.connection import RedisConnection, suppress_missing_stream
from dynsc.runs.directory import RunDirectory
from dynsc.runs.status import QueueStatus

WORKER_TIMEOUT_VARIABLE = "DYNSC_WORKER_TIMEOUT"
WORKER_TIMEOUT_SECONDS = 60.0
"""A worker without a heartbeat for this long is dead."""
NO_WORKER_TIMEOUT_SECONDS = 3600.0
STREAM_TTL_SECONDS = 120
"""The streams of a killed trainer expire after this long."""
MAX_ATTEMPTS = 3

logger = logging.getLogger(__name__)


@dataclass
class PendingTask:
    body: str
    entry_id: str | None = None
    """Its entry in the task stream. None makes the supervisor thread submit it."""
    failed_workers: list[str] = field(default_factory=list)
    future: Future[Result] = field(default_factory=Future)


class RedisExchange:
    """A context manager, to be entered while holding the run's lock. A thread supervises the tasks."""

    def __init__(self, url: str, run: RunDirectory) -> None:
        self._run, self._connection, self._worker_timeout = run, RedisConnection(url), _get_worker_timeout()
        self._channel, self._discovery_file = Channel(), DiscoveryFile(run)
        self._task_ids = map(str, itertools.count())
        self._tasks: dict[str, PendingTask] = {}
        self._heartbeat_times: dict[str, float] = {}
        self._running_count, self._last_failure = 0, ""
        self._no_worker_since: float | None = None
        self._error: Exception | None = None
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._supervise_tasks, name="exchange", daemon=True)

    def __enter__(self) -> Self:
        self._connection.wait_until_connected()
        self._discovery_file.write_channel(self._channel)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._wake_supervisor()
        self._thread.join()
        self._discovery_file.delete_file()
        with suppress(RedisError):  # the streams expire in any case
            self._connection.client.delete(self._channel.tasks, self._channel.replies)
        self._connection.client.close()

    def submit(self, tasks: Sequence[Task]) -> Sequence[Future[Result]]:
        pending = [PendingTask(TASK_ADAPTER.dump_json(task).decode()) for task in tasks]
        with self._lock:
            if self._error:
                raise self._error
            for task in pending:
                task.future.set_running_or_notify_cancel()  # a submitted task can't be canceled
                self._tasks[next(self._task_ids)] = task
        self._wake_supervisor()
        return [task.future for task in pending]

    def get_queue_status(self) -> QueueStatus:
        task_count = len(self._tasks)
        running = min(self._running_count, task_count)
        return QueueStatus(workers=len(self._heartbeat_times), queued=task_count - running, running=running)

    def _wake_supervisor(self) -> None:
        if self._connection.is_connected:
            with suppress(RedisError):
                self._connection.client.xadd(self._channel.replies, {"wake": ""}, nomkstream=True)

    def _supervise_tasks(self) -> None:
        error: Exception = DynscError("the exchange was closed before its tasks were done")
        try:
            while not self._closing.is_set():
                # On a dedicated connection every restart of Redis raises. The pool would reconnect silently.
                with (
                    self._connection.suppress_outage(),
                    suppress_missing_stream(),
                    self._connection.client.client() as client,
                ):
                    self._create_streams(client)
                    self._connection.record_success()
                    self._serve_streams(client)
        except Exception as failure:
            error = failure
        with self._lock:
            self._error = error
            for task in self._tasks.values():
                task.future.set_exception(error)

    def _create_streams(self, client: Any) -> None:
        """Replace the task stream with an empty one, and mark every task for resubmission."""
        tasks, replies = self._channel.tasks, self._channel.replies
        batch = client.pipeline().delete(tasks).xgroup_create(tasks, CONSUMER_GROUP, "0", mkstream=True)
        batch.xadd(replies, {"wake": ""})
        batch.expire(tasks, STREAM_TTL_SECONDS).expire(replies, STREAM_TTL_SECONDS).execute()
        for task in self._tasks.copy().values():
            task.entry_id = None

    def _serve_streams(self, client: Any) -> None:
        """Return when the exchange closes, or when the streams must be recreated."""
        check_time = -math.inf
        while not self._closing.is_set():
            if time.monotonic() - check_time >= HEARTBEAT_SECONDS:
                if not (self._renew_streams(client) and self._remove_dead_workers(client)):
                    return
                self._discovery_file.renew_mtime()
                check_time = time.monotonic()
            self._send_tasks(client)
            self._receive_replies(client)
            self._require_workers()

    def _renew_streams(self, client: Any) -> bool:
        """Return whether both streams still exist."""
        return all(
            client.expire(key, STREAM_TTL_SECONDS) for key in (self._channel.tasks, self._channel.replies)
        )

    def _send_tasks(self, client: Any) -> None:
        unsent = {task_id: task for task_id, task in self._tasks.copy().items() if task.entry_id is None}
        batch = client.pipeline()
        for task_id, task in unsent.items():
            batch.xadd(self._channel.tasks, {"task_id": task_id, "task": task.body}, nomkstream=True)
        for task, entry_id in zip(unsent.values(), batch.execute(), strict=True):
            task.entry_id = entry_id

    def _receive_replies(self, client: Any) -> None:
        for stream, entries in client.xread(
            {self._channel.replies: "0"}, block=round(HEARTBEAT_SECONDS * 1000)
        ):
            client.xdel(stream, *(entry_id for entry_id, _ in entries))
            for _, fields in entries:
                if "reply" in fields:
                    self._handle_reply(client, Reply.model_validate_json(fields["reply"]))

    def _handle_reply(self, client: Any, reply: Reply) -> None:
        self._heartbeat_times[reply.worker] = time.monotonic()
        task = self._tasks.get(reply.task_id)
        if reply.kind == "left":
            del self._heartbeat_times[reply.worker]
            for claimed_task, _ in self._list_claimed_tasks(client, consumername=reply.worker):
                self._delete_entry(client, claimed_task)
        elif task and reply.kind == "done":
            result = RESULT_ADAPTER.validate_json(reply.body)
            self._tasks.pop(reply.task_id).future.set_result(result)
            self._delete_entry(client, task)
        elif task and reply.kind == "failed" and reply.entry_id == task.entry_id:
            self._retry_task(client, task, reply.worker, reply.body)

    def _remove_dead_workers(self, client: Any) -> bool:
        """Retry their tasks. Return False if deleting a consumer lost a task that it had just claimed."""
        stream, timeout, now = self._channel.tasks, self._worker_timeout, time.monotonic()
        self._heartbeat_times = {name: at for name, at in self._heartbeat_times.items() if now - at < timeout}
        # XAUTOCLAIM would not return the previous consumer, which the retry limit and the error need.
        for task, worker in self._list_claimed_tasks(client, idle=round(timeout * 1000)):
            self._retry_task(client, task, worker, f"the worker died or sent no heartbeat for {timeout:g} s")
        counts = {each["name"]: each["pending"] for each in client.xinfo_consumers(stream, CONSUMER_GROUP)}
        self._running_count = sum(counts.values())
        dead = [name for name, count in counts.items() if not count and name not in self._heartbeat_times]
        return not any(client.xgroup_delconsumer(stream, CONSUMER_GROUP, name) for name in dead)

    def _list_claimed_tasks(self, client: Any, **filters: Any) -> list[tuple[PendingTask, str]]:
        """Return each claimed task with its worker. `filters` are those of XPENDING."""
        tasks = {task.entry_id: task for task in self._tasks.copy().values()}
        rows = client.xpending_range(self._channel.tasks, CONSUMER_GROUP, "-", "+", len(tasks) + 1, **filters)
        return [(tasks[row["message_id"]], row["consumer"]) for row in rows if row["message_id"] in tasks]

    def _delete_entry(self, client: Any, task: PendingTask) -> None:
        stream, entry_id, task.entry_id = self._channel.tasks, task.entry_id, None
        if entry_id:
            client.pipeline().xack(stream, CONSUMER_GROUP, entry_id).xdel(stream, entry_id).execute()

    def _retry_task(self, client: Any, task: PendingTask, worker: str, error: str) -> None:
        task.failed_workers.append(worker)
        self._last_failure = f"on {worker}: {error}"
        # One faulty worker can fail a task many times while the healthy ones are busy.
        is_task_fault = len(set(task.failed_workers)) > 1 or self._heartbeat_times.keys() <= {worker}
        if len(task.failed_workers) >= MAX_ATTEMPTS and is_task_fault:
            raise DynscError(f"a task failed {len(task.failed_workers)} times, last {self._last_failure}")
        logger.info("Repeating a task that failed %s", self._last_failure)
        self._delete_entry(client, task)

    def _require_workers(self) -> None:
        if self._heartbeat_times or not self._tasks:
            self._no_worker_since = None
        elif self._no_worker_since is None:
            self._no_worker_since = time.monotonic()
            command = ["dynsc", "worker", str(self._run.root), "--redis", self._connection.address]
            logger.info("Waiting for a worker: %s ...", shlex.join(command))
        elif time.monotonic() - self._no_worker_since > NO_WORKER_TIMEOUT_SECONDS:
            cause = f"; the last task failure was {self._last_failure}" if self._last_failure else ""
            raise DynscError(f"no worker has been alive for {NO_WORKER_TIMEOUT_SECONDS:g} s{cause}")


def _get_worker_timeout() -> float:
    minimum, text = 4 * HEARTBEAT_SECONDS, os.environ.get(WORKER_TIMEOUT_VARIABLE)
    with suppress(ValueError):
        if minimum <= (seconds := float(text or WORKER_TIMEOUT_SECONDS)) < math.inf:
            return seconds
    raise DynscError(
        f"{WORKER_TIMEOUT_VARIABLE} must be a number of seconds, at least {minimum:g}; got '{text}'"
    )
