"""Score videos for subject consistency, and post-train video generators on that score."""

from importlib import import_module
from typing import Any

__version__ = "0.5.0"

# Each name is imported on first access, so that the client and the command line start without torch.
_MODULE_BY_NAME = {
    "DynscError": "dynsc.errors",
    "FluxFlowDataset": "dynsc.integrations.fluxflow_dataset",
    "RewardClient": "dynsc.client.reward_client",
    "Score": "dynsc.results",
    "Scorer": "dynsc.rewards.scorer",
    "Video": "dynsc.video.clip",
    "compare_videos": "dynsc.api.comparison",
    "dry_run_training": "dynsc_console.launcher",
    "evaluate_models": "dynsc.api.evaluation.evaluator",
    "export_adapter": "dynsc.api.export",
    "generate_videos": "dynsc.api.generation",
    "plan_recipe": "dynsc_console.launcher",
    "run_training": "dynsc_console.launcher",
    "shuffle_frames": "dynsc.video.fluxflow",
    "validate_preset": "dynsc.api.validation",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'dynsc' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
