"""Cards for a run's state, and for the health of its trainer, workers and reward servers."""

from collections import Counter

import numpy as np

from dynsc.runs.status import RunStatus
from dynsc_console.dashboard.cards.status_card import StatusCard, Tone
from dynsc_console.dashboard.cards.timing import RECENT_UPDATE_COUNT
from dynsc_console.dashboard.metrics_log import StageLog
from dynsc_console.dashboard.runs import RunSnapshot
from dynsc_console.formatting.text import format_count, format_duration

RESUME_HINT = "The same command resumes it from the last checkpoint."


def build_state_card(run: RunSnapshot) -> StatusCard:
    status, age = run.status, format_duration(run.heartbeat_age_seconds)
    if run.state == "finished":
        result = run.current_stage.result
        if result and result.has_collapsed:
            return StatusCard("bad", "Collapsed", str(result.stop))
        return StatusCard("plain", "Finished", str(result.stop) if result and result.stop else "")
    if not status:
        return StatusCard("plain", "Not running")
    match run.state:
        case "failed":
            return StatusCard("bad", "Failed", f"It stopped {age} ago with this error: {status.error}")
        case "interrupted":
            return StatusCard("warn", "Interrupted", f"It was stopped {age} ago. {RESUME_HINT}")
        case "dead":
            detail = f"No heartbeat for {age}: its trainer was killed or is unreachable. {RESUME_HINT}"
            return StatusCard("bad", "Dead", detail)
        case "stalled":
            cause = status.blocking_reason or "the trainer is alive, but this exceeds its stall timeout"
            idle_time = format_duration(run.read_time - status.progressed)
            return StatusCard("bad", "Stalled", f"No progress for {idle_time}: {cause}.")
    return StatusCard("good", "Running")


def build_health_cards(run: RunSnapshot) -> dict[str, StatusCard]:
    """Return a card per component. There are none unless the trainer is alive, as its status is stale."""
    status = run.status
    if not status or run.state not in ("running", "stalled"):
        return {}
    progress = f"progress {format_duration(round(run.read_time - status.progressed))} ago"
    cards = {"Trainer": StatusCard("good" if run.state == "running" else "bad", status.activity, progress)}
    if queue := status.queue:
        tasks = f"{format_count(queue.running, 'task')} running, {queue.queued:,} waiting"
        cards["Workers"] = StatusCard("good" if queue.workers else "bad", f"{queue.workers} alive")
        cards["Queue"] = StatusCard("plain", tasks)
        cards["Reward server"] = _build_server_card(status, run.current_stage.log)
    return cards


def _build_server_card(status: RunStatus, log: StageLog) -> StatusCard:
    recent_failures = log.rows["failed"][-RECENT_UPDATE_COUNT:]
    failed_fraction = float(np.nan_to_num(recent_failures).mean()) if len(recent_failures) else 0
    problems = [address for address, readiness in status.servers.items() if readiness == "down"]
    if failed_fraction:
        problems.append(f"{failed_fraction:.1%} of recent videos could not be scored")
    detail, counts = "; ".join(problems), Counter(status.servers.values())
    if not counts:
        tone: Tone = "warn" if failed_fraction else "plain"
        return StatusCard(tone, "not monitored", detail or "give the trainer DYNSC_SERVER")
    headline = ", ".join(f"{count} {readiness}" for readiness, count in counts.items())
    if set(counts) == {"down"}:
        return StatusCard("bad", headline, detail)
    return StatusCard(
        "good" if set(counts) == {"ready"} and not failed_fraction else "warn", headline, detail
    )
