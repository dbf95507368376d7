"""A worker's side of the Redis exchange: discovering the channel, consuming tasks and sending heartbeats."""

import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field

from redis import RedisError

from dynsc.errors import DynscError
from dynsc.exchange.messages import Result
from dynsc.exchange.protocol import MAX_TASKS_IN_FLIGHT, TaskHandler, start_task
from dynsc.exchange.redis.channel import (
    CONSUMER_GROUP,
    HEARTBEAT_SECONDS,
    RESULT_ADAPTER,
    TASK_ADAPTER,
    Channel,
    DiscoveryFile,
    Reply,
)
from dynsc.exchange.redis.connection import POLL_SECONDS, RedisConnection, suppress_missing_stream
from dynsc.runs.directory import RunDirectory
from dynsc.utils.device_faults import find_device_fault
from dynsc.utils.services import run_periodically
from dynsc.utils.terminal import USER_ERRORS, describe_error
from dynsc_rollout_workers.metrics import WorkerMetrics

MAX_BACKOFF_SECONDS = 60
MAX_RENEWALS_WITHOUT_STREAM = 20
"""A trainer renews the discovery file only while its streams exist. Past this, it uses another Redis."""
PENDING_POLL_SECONDS = 0.01
"""How often a worker looks for its next task while the previous one is scored."""

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class ClaimedTask:
    entry_id: str
    task_id: str
    body: str
    start_time: float = field(default_factory=time.monotonic)
    future: Future[Result] = field(default_factory=Future)
    is_replied: bool = False


class TaskConsumer:
    def __init__(self, url: str, run: RunDirectory, metrics: WorkerMetrics) -> None:
        """Block until the Redis at `url` responds."""
        self.name = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        self._run, self._metrics = run, metrics
        self._connection, self._discovery_file = RedisConnection(url), DiscoveryFile(run)
        self._channel: Channel | None = None
        self._claimed: list[ClaimedTask] = []
        self._reply_lock = threading.Lock()
        self._last_contact_renewal = self._failure_count = 0
        metrics.busy.set_function(lambda: bool(self._claimed))
        self._connection.wait_until_connected()

    def consume_tasks(self, open_handler: Callable[[], AbstractContextManager[TaskHandler]]) -> None:
        """Run tasks until the run has finished. On any exit, the trainer resubmits the claimed tasks.

        Args:
            open_handler: Called for each start of a trainer, as a cached model's files may have changed.

        Raises:
            DeviceFaultError: After a CUDA fault, so that a supervisor restarts the process.
        """
        try:
            with run_periodically(self._send_heartbeat, HEARTBEAT_SECONDS):
                logger.info("Waiting for a trainer in %s.", self._run.root)
                while not self._run.summary.exists():
                    if channel := self._discovery_file.read_channel():
                        with open_handler() as handler:
                            self._serve_channel(handler, channel)
                    else:
                        time.sleep(POLL_SECONDS)
        finally:
            with self._reply_lock:  # a reply after `left` would count as a heartbeat, or as a failed attempt
                channel, self._channel = self._channel, None
            if channel:
                with suppress(RedisError):
                    channel.send_reply(self._connection.client, Reply(kind="left", worker=self.name))
            self._connection.client.close()

    def _serve_channel(self, handler: TaskHandler, channel: Channel) -> None:
        self._channel, self._failure_count = channel, 0
        self._last_contact_renewal = self._discovery_file.renewal_count
        self._send_heartbeat()
        logger.info("Joined the run as %s.", self.name)
        while self._discovery_file.read_channel() == channel and not self._run.summary.exists():
            if self._claimed and self._claimed[0].future.done():
                self._finish_task(channel, self._claimed[0])
            elif len(self._claimed) >= MAX_TASKS_IN_FLIGHT:
                wait([self._claimed[0].future], HEARTBEAT_SECONDS)
            elif task := self._claim_task(channel):
                self._start_task(handler, channel, task)
            elif self._claimed:
                wait([self._claimed[0].future], PENDING_POLL_SECONDS)
        self._channel, self._claimed = None, []
        if not self._run.summary.exists():
            logger.info("The trainer has stopped; waiting for it to restart.")

    def _claim_task(self, channel: Channel) -> ClaimedTask | None:
        """Blocks for up to one heartbeat interval, unless a claimed task may finish meanwhile."""
        streams, block = None, None if self._claimed else round(HEARTBEAT_SECONDS * 1000)
        with self._connection.suppress_outage(), suppress_missing_stream():
            streams = self._connection.client.xreadgroup(
                CONSUMER_GROUP, self.name, {channel.tasks: ">"}, count=1, block=block
            )
        renewal_count = self._discovery_file.renewal_count
        if streams is not None or not self._connection.is_connected:
            self._last_contact_renewal = renewal_count
        elif renewal_count - self._last_contact_renewal > MAX_RENEWALS_WITHOUT_STREAM:
            address = self._connection.address
            raise DynscError(f"the trainer in {self._run.root} uses another Redis than {address}")
        else:
            time.sleep(POLL_SECONDS)
        if not streams:
            return None
        [(_, [(entry_id, fields)])] = streams
        return ClaimedTask(entry_id, fields["task_id"], fields["task"])

    def _start_task(self, handler: TaskHandler, channel: Channel, task: ClaimedTask) -> None:
        self._claimed.append(task)
        try:
            task.future = start_task(handler, TASK_ADAPTER.validate_json(task.body))
        except ValueError as error:  # from a trainer of another version
            task.future.set_exception(error)

        def send_result_on_completion(_: object) -> None:
            """The main thread may be sampling the next task. It retries in `_finish_task`."""
            with suppress(RedisError):
                self._send_result(channel, task)

        task.future.add_done_callback(send_result_on_completion)

    def _send_result(self, channel: Channel, task: ClaimedTask) -> None:
        """Send the reply to a completed task, unless it has been sent or the worker has left `channel`."""
        with self._reply_lock:
            if not task.is_replied and channel == self._channel:
                error, ids = task.future.exception(), {"entry_id": task.entry_id, "task_id": task.task_id}
                body = (
                    describe_error(error)
                    if error
                    else RESULT_ADAPTER.dump_json(task.future.result()).decode()
                )
                reply = Reply(kind="failed" if error else "done", worker=self.name, body=body, **ids)
                channel.send_reply(self._connection.client, reply)
                task.is_replied = True
                self._metrics.tasks.labels(reply.kind).inc()
                self._metrics.seconds.observe(time.monotonic() - task.start_time)

    def _finish_task(self, channel: Channel, task: ClaimedTask) -> None:
        while not task.is_replied:
            with self._connection.suppress_outage():
                self._send_result(channel, task)
        error = task.future.exception()
        self._claimed.remove(task)
        self._failure_count = self._failure_count + 1 if error else 0
        if error:
            if device_fault := find_device_fault(error):
                raise device_fault from error
            unexpected_error = None if isinstance(error, USER_ERRORS) else error
            logger.warning("A task failed: %s", describe_error(error), exc_info=unexpected_error)
            self._wait_after_failure(channel)

    def _wait_after_failure(self, channel: Channel) -> None:
        """Exponential backoff: a faulty worker fails quickly, and would otherwise claim every task."""
        seconds = min(POLL_SECONDS * 2 ** min(self._failure_count, 16), MAX_BACKOFF_SECONDS)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and self._discovery_file.read_channel() == channel:
            time.sleep(POLL_SECONDS)
        self._last_contact_renewal = self._discovery_file.renewal_count

    def _send_heartbeat(self) -> None:
        channel, client = self._channel, self._connection.client
        entry_ids = [task.entry_id for task in self._claimed.copy()]
        with suppress(RedisError):  # the main thread reports Redis errors
            if channel:
                channel.send_reply(client, Reply(kind="alive", worker=self.name))
            if channel and entry_ids:  # claiming an entry again resets its idle time
                client.xclaim(channel.tasks, CONSUMER_GROUP, self.name, 0, entry_ids, justid=True)
