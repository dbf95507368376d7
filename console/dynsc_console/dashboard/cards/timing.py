"""The card that splits a run's wall time by phase."""

import numpy as np

from dynsc.runs.status import REPORT_ACTIVITY
from dynsc_console.dashboard.cards.status_card import StatusCard
from dynsc_console.dashboard.metrics_log import PHASES
from dynsc_console.dashboard.runs import RunSnapshot, StageSnapshot
from dynsc_console.formatting.text import format_duration

RECENT_UPDATE_COUNT = 20
PHASE_LABELS = dict(zip(PHASES, ("sampling and scoring", "training", "evaluation"), strict=True))
UNTIMED_LABEL = "setup, saving and reports"


def get_elapsed_seconds(run: RunSnapshot) -> float:
    """Excludes the time between a stop and a resume, and the work that a resume discarded."""
    logged = [stage.log.rows["seconds"][-1] for stage in run.stages if len(stage.log.rows)]
    if (
        logged
        and run.status
        and run.status.activity == REPORT_ACTIVITY
        and run.state in ("running", "stalled")
    ):
        logged[-1] += max(run.read_time - run.log_mtime, 0)  # the report writes no log row
    finished = sum(stage.result.seconds or 0 for stage in run.stages if stage.result)
    return float(np.nanmax([run.summary.seconds if run.summary else finished, *logged]))


def compute_phase_fractions(run: RunSnapshot) -> dict[str, float]:
    """Return each phase's fraction of the elapsed time, by label. Empty if the log has no timing."""
    seconds = dict.fromkeys(PHASE_LABELS.values(), 0.0)
    for stage in run.stages:
        rows = stage.log.rows
        if stage.config.kind == "sft":
            seconds[PHASE_LABELS["training"]] += float(np.nansum(np.diff(rows["seconds"])))
        for phase, label in PHASE_LABELS.items():
            seconds[label] += float(np.nansum(rows[phase]))
    if not (timed_seconds := sum(seconds.values())):
        return {}
    total_seconds = max(get_elapsed_seconds(run), timed_seconds)
    seconds[UNTIMED_LABEL] = total_seconds - timed_seconds
    return {label: value / total_seconds for label, value in seconds.items()}


def estimate_update_seconds(stage: StageSnapshot) -> float | None:
    """Return the mean duration of the recent updates, without their evaluations if the log times those."""
    rows = stage.log.rows[-RECENT_UPDATE_COUNT - 1 :]
    seconds = np.diff(rows["seconds"]) - np.nan_to_num(rows["evaluation"][1:])
    if len(rows) == 1:  # the first row's `seconds` includes the setup
        seconds = rows["rollouts"] + rows["training"]
    return float(seconds.mean()) if len(seconds) and np.isfinite(seconds).all() else None


def build_timing_card(run: RunSnapshot) -> StatusCard:
    if not run.completed_updates:
        return StatusCard("plain", "Setup, so far", "Loading models and evaluating the base come first.")
    update_seconds, fractions = estimate_update_seconds(run.current_stage), compute_phase_fractions(run)
    detail = f"{format_duration(get_elapsed_seconds(run))} in total"
    detail += f"; {format_duration(update_seconds)} per update." if update_seconds else "."
    if not fractions:
        return StatusCard("plain", "Not recorded", f"{detail} Its log has no time per phase.")
    label = max(fractions, key=fractions.__getitem__)
    return StatusCard("plain", f"{fractions[label]:.0%} on {label}", detail)
