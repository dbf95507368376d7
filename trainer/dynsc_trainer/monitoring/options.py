"""Monitoring options. They are not part of the recipe, so they may change on a resume."""

from dataclasses import dataclass
from importlib.util import find_spec

from dynsc.errors import DynscError

TRACKER_PACKAGES = {"tensorboard": "tensorboard", "wandb": "wandb", "wandb-offline": "wandb"}
"""Each tracker's package, which is also the name of its extra."""


@dataclass(frozen=True)
class MonitoringOptions:
    track: str = ""
    """Trackers, separated by commas."""
    metrics_port: int | None = None
    metrics_host: str = "127.0.0.1"
    server: str | None = None
    """The reward servers whose health is reported."""

    @property
    def trackers(self) -> list[str]:
        return sorted(set(self.track.lower().replace(",", " ").split()))

    def __post_init__(self) -> None:
        for name in self.trackers:
            if name not in TRACKER_PACKAGES:
                raise DynscError(f"no tracker '{name}'; choose from {', '.join(TRACKER_PACKAGES)}")
            if not find_spec(package := TRACKER_PACKAGES[name]):
                raise DynscError(f"--track {name} needs the {package} extra: pip install '.[{package}]'")
        if {"wandb", "wandb-offline"} <= set(self.trackers):
            raise DynscError("give --track either wandb or wandb-offline")


STATUS_ONLY = MonitoringOptions()
