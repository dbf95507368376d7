"""A run's two Redis streams, their messages, and the file through which workers discover them."""

import json
import os
import uuid
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import TypeAdapter

from dynsc.exchange.messages import Result, Task
from dynsc.runs.directory import RunDirectory
from dynsc.runs.migrations import DOCUMENT_FORMAT, require_format
from dynsc.utils.files import write_text
from dynsc.utils.schema import StrictModel

CONSUMER_GROUP = "workers"
HEARTBEAT_SECONDS = 0.5

TASK_ADAPTER: TypeAdapter[Task] = TypeAdapter(Task)
RESULT_ADAPTER: TypeAdapter[Result] = TypeAdapter(Result)


class Reply(StrictModel):
    """A message from a worker. Every kind but `left` also counts as a heartbeat."""

    kind: Literal["alive", "done", "failed", "left"]
    worker: str
    entry_id: str = ""
    """The stream entry of one submission of the task."""
    task_id: str = ""
    """The same for every resubmission."""
    body: str = ""
    """The serialized result, or the error message."""


@dataclass(frozen=True)
class Channel:
    """Each start of a trainer has a new one, which isolates it from earlier starts and from other runs."""

    name: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def tasks(self) -> str:
        return f"dynsc:{self.name}:tasks"

    @property
    def replies(self) -> str:
        return f"dynsc:{self.name}:replies"

    def send_reply(self, client: Any, reply: Reply) -> None:
        """Drops the reply if the stream is missing: one created here would never be read or expire."""
        client.xadd(self.replies, {"reply": reply.model_dump_json()}, nomkstream=True)


class DiscoveryFile:
    """Names the channel. The trainer renews its mtime, which distinguishes it from a stale file or a copy."""

    def __init__(self, run: RunDirectory) -> None:
        self._path = run.root / ".exchange"
        self._channel: Channel | None = None
        self._mtime_ns = 0
        self.renewal_count = 0
        """The changes of mtime that `read_channel` has observed for the current channel."""

    def write_channel(self, channel: Channel) -> None:
        write_text(self._path, json.dumps({"format": DOCUMENT_FORMAT, "channel": channel.name}))

    def renew_mtime(self) -> None:
        os.utime(self._path)

    def delete_file(self) -> None:
        self._path.unlink(missing_ok=True)

    def read_channel(self) -> Channel | None:
        """Return the channel, or None until a renewal has been observed."""
        try:
            with self._path.open("rb") as file:  # opening makes an NFS client revalidate the mtime
                stored, mtime_ns = json.load(file), os.fstat(file.fileno()).st_mtime_ns
        except (FileNotFoundError, json.JSONDecodeError):  # fmt: skip  # the latter during a copy
            return None
        require_format(stored, self._path)
        channel, is_renewed = Channel(stored["channel"]), mtime_ns != self._mtime_ns
        self.renewal_count = self.renewal_count + is_renewed if channel == self._channel else 0
        self._channel, self._mtime_ns = channel, mtime_ns
        return channel if self.renewal_count else None
