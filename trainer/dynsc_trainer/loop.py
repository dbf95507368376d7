"""The training loop of every stage: resume, update, evaluate, log and checkpoint."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from dynsc.config.recipe import get_stage_name
from dynsc.metrics.gain import Comparison
from dynsc.runs.checkpoints import Checkpoint, load_latest_checkpoint, save_checkpoint
from dynsc.runs.metrics_log import append_log_row, truncate_log
from dynsc.runs.status import REPORT_ACTIVITY
from dynsc.runs.summary import EarlyStop, StageSummary
from dynsc.utils.progress import ProgressCallback
from dynsc_trainer.context import StageContext
from dynsc_trainer.monitoring.monitor import Monitor

LogRow = dict[str, Any]


class StageTrainer(Protocol):
    """Every rank makes the same calls in the same order. Updates count from 1 in each stage."""

    @property
    def early_stop(self) -> EarlyStop | None:
        """The reason to end the stage now, if there is one."""

    def start_stage(self) -> None:
        """Prepare for the first update. A resumed run calls `load_checkpoint` instead."""

    def train_step(self, update: int) -> LogRow:
        """Make one optimizer step, and return its log row."""

    def get_due_evaluation(self, update: int) -> Callable[[], Comparison] | None:
        """Return the function that evaluates the policy after `update`, if an evaluation is due."""

    def is_evaluation_scheduled(self, update: int) -> bool:
        """Return whether `update` is evaluated even if it is not the stage's last."""

    def describe_row(self, row: LogRow) -> str:
        """Return a short status for the progress bar."""

    def state_dict(self) -> tuple[dict[str, dict[str, Tensor]], dict[str, Any]]:
        """Return `Checkpoint.tensors` and `Checkpoint.state`."""

    def load_checkpoint(self, checkpoint: Checkpoint) -> bool:
        """Restore the state. Return whether it then differs, as it does after a baseline is re-measured."""

    def finish_stage(self) -> StageSummary:
        """Write the stage's results to its directory."""


def run_stage(
    create_trainer: Callable[[Callable[[str], None]], StageTrainer],
    context: StageContext,
    earlier_stages: Sequence[StageSummary],
    on_progress: ProgressCallback,
    monitor: Monitor,
) -> StageSummary:
    """Train one stage from its latest checkpoint.

    Args:
        create_trainer: Takes a function that sets the progress bar's status.
        earlier_stages: Their totals offset the log, which counts updates and seconds from the run's start.
            Checkpoints and `on_progress` count from the stage's start.
    """
    ranks, name = context.ranks, get_stage_name(context.stage)
    checkpoint = load_latest_checkpoint(context.directory.checkpoints)
    update, elapsed_seconds = (checkpoint.update, checkpoint.seconds) if checkpoint else (0, 0.0)
    row = checkpoint.unlogged if checkpoint else None
    start_time = time.monotonic() - elapsed_seconds
    update_offset = sum(stage.updates or 0 for stage in earlier_stages)
    seconds_offset = sum(stage.seconds or 0 for stage in earlier_stages)

    def save_state(unlogged_row: LogRow | None = None) -> None:
        tensors, values = trainer.state_dict()
        state = Checkpoint(update, time.monotonic() - start_time, tensors, values, unlogged_row)
        ranks.run_on_main_rank(lambda: save_checkpoint(context.directory.checkpoints, state))

    monitor.begin_stage(update_offset + update)
    on_progress(update, f"resuming after update {update}" if checkpoint else "preparing")
    ranks.run_on_main_rank(partial(truncate_log, context.run.metrics, update_offset + update - bool(row)))
    trainer = create_trainer(lambda status: on_progress(update, status))
    if checkpoint:
        is_changed = trainer.load_checkpoint(checkpoint)
        del checkpoint
        if is_changed:
            save_state(row)
    else:
        trainer.start_stage()
        save_state()

    monitor.set_activity("updating")
    while row or (update < context.updates and not trainer.early_stop):
        if not row:
            update += 1
            row = trainer.train_step(update)
        if evaluate := trainer.get_due_evaluation(update):
            save_state(row)  # cached rollouts need these exact weights, which a GPU may not reproduce
            evaluation_start_time = time.monotonic()
            row["evaluation"] = evaluate().model_dump()
            row["timing"]["evaluation"] = round(time.monotonic() - evaluation_start_time, 3)
            # An unscheduled last evaluation is not checkpointed, so that the stage can be extended.
            is_checkpoint_due = trainer.is_evaluation_scheduled(update)
        else:
            is_checkpoint_due = update % context.stage.checkpoint_every == 0 or update == context.updates
        seconds = round(seconds_offset + time.monotonic() - start_time, 3)
        row = {"update": update_offset + update, "stage": name, "seconds": seconds, **row}
        ranks.run_on_main_rank(partial(append_log_row, context.run.metrics, row))
        monitor.log_update(row)
        if is_checkpoint_due:
            save_state()
        on_progress(update, trainer.describe_row(row))
        row = None

    monitor.set_activity(REPORT_ACTIVITY)
    on_progress(update, REPORT_ACTIVITY)
    summary = trainer.finish_stage()
    monitor.log_report(summary)
    stop = trainer.early_stop
    if stop and stop.kind == "stalled" and update == context.updates:
        stop = None
    seconds = round(time.monotonic() - start_time, 1)
    return summary.model_copy(update={"name": name, "updates": update, "seconds": seconds, "stop": stop})
