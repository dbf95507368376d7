"""The server's settings, and the state that the app shares with its HTTP server."""

from dataclasses import dataclass

from dynsc.client.upload import MAX_BODY_BYTES
from dynsc.rewards.weights import DEFAULT_TERMS, parse_weights
from dynsc.utils.device_faults import DeviceFaultError
from dynsc.video.clip import check_fps


@dataclass(frozen=True)
class ServerSettings:
    queue: int = 128
    """Requests that are being received, are waiting or are being scored."""
    threads: int | None = None
    """Videos that are scored at once."""
    terms: str = DEFAULT_TERMS
    fps: float | None = None
    """Both are for the /compute requests that give no `terms` or `fps` parameter."""
    body_bytes: int = MAX_BODY_BYTES
    queue_bytes: int = 8 * 2**30
    """Of all the bodies in the queue, which wait on disk."""
    min_bytes_per_second: float = 16 * 2**10
    idle_seconds: float = 10
    """An upload is dropped when it falls this far behind the minimum rate. Bursts earn no more than this."""

    def __post_init__(self) -> None:
        parse_weights(self.terms)
        if self.fps is not None:
            check_fps(self.fps)


@dataclass
class Lifecycle:
    is_stopping: bool = False
    device_fault: DeviceFaultError | None = None
    exits_on_fault: bool = False
    """False for a server inside a trainer's process: it reports the fault to the trainer, which exits."""
