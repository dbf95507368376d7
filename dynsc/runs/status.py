"""`status.json`: the trainer's activity, or why it stopped. The trainer rewrites it at each heartbeat."""

from typing import Literal

from pydantic import BaseModel, Field

from dynsc.runs.summary import VersionedDocument

HEARTBEAT_SECONDS = 2.0
HEARTBEAT_TIMEOUT_SECONDS = 60.0
"""A trainer without a heartbeat for this long is considered dead."""
BLOCKED_TIMEOUT_SECONDS = 30.0
"""How long tasks may wait without a worker or a reward server before the run counts as stalled."""
MIN_STALL_TIMEOUT_SECONDS = 300.0
REPORT_ACTIVITY = "writing the report"

RunState = Literal["running", "stalled", "dead", "failed", "interrupted", "finished"]
Readiness = Literal["ready", "full", "down"]


class QueueStatus(BaseModel):
    """The number of live workers, and of tasks in each state."""

    workers: int
    queued: int
    running: int

    @property
    def unfinished(self) -> int:
        return self.queued + self.running


class RunStatus(VersionedDocument):
    """The field names are the keys of `status.json`."""

    state: Literal["running", "failed", "interrupted", "finished"] = "running"
    error: str | None = None
    activity: str = "starting"
    update: int = 0
    updates: int
    """The completed and the planned updates, over all stages."""
    beat: float
    """Unix time of this heartbeat."""
    progressed: float
    """Unix time of the last completed update or task."""
    patience: float = MIN_STALL_TIMEOUT_SECONDS
    """The stall timeout of this run, in seconds."""
    queue: QueueStatus | None = None
    servers: dict[str, Readiness] = Field(default_factory=dict)
    """The monitored reward servers, by address."""

    @property
    def blocking_reason(self) -> str | None:
        """Why the unfinished tasks can't run, if that is known."""
        if not (self.queue and self.queue.unfinished):
            return None
        if not self.queue.workers:
            return "no worker is alive"
        return "no reward server answers" if set(self.servers.values()) == {"down"} else None

    def get_state(self, now: float) -> RunState:
        """Return the run's state at the Unix time `now`."""
        if self.state != "running":
            return self.state
        if now - self.beat > HEARTBEAT_TIMEOUT_SECONDS:
            return "dead"
        timeout = BLOCKED_TIMEOUT_SECONDS if self.blocking_reason else self.patience
        return "stalled" if self.beat - self.progressed > timeout else "running"
