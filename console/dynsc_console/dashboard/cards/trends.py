"""The card that says whether a run is improving.

The evaluations decide. The training rollouts warn of a decline since the latest evaluation.
"""

import numpy as np

from dynsc.metrics.guards import GUARDS
from dynsc_console.dashboard.cards.status_card import StatusCard
from dynsc_console.dashboard.cards.verdicts import build_comparison_card
from dynsc_console.dashboard.metrics_log import StageLog
from dynsc_console.dashboard.runs import RunSnapshot, StageSnapshot
from dynsc_console.formatting.text import format_count, format_signed_percent
from dynsc_trainer.nft.collapse import COLLAPSE_THRESHOLD

SIGNIFICANT_STANDARD_ERRORS = 3
"""A change in the training reward beyond this many standard errors is not reported as noise."""
MIN_TREND_WINDOW = 3
PLATEAU_EVALUATION_COUNT = 2
"""A stage has plateaued after this many evaluations without a better gain."""
INVALID_HEADLINE = "No valid gain"


def build_trend_card(run: RunSnapshot) -> StatusCard:
    stage = run.current_stage
    if stage.config.kind == "sft":
        return _build_loss_card(stage.log)
    card, (has_fallen, trend) = _build_gain_card(stage), _describe_reward_trend(stage.log)
    if card.tone == "good" and not stage.result and _may_have_inherited_gain(run):
        card = StatusCard("plain", "It holds a gain", f"{card.detail} That includes earlier stages' gain.")
    violations = "" if stage.result else _describe_guard_violations(stage.log)
    detail = " ".join(filter(None, (card.detail, trend, violations)))
    if not stage.result and card.tone in ("good", "plain") and (has_fallen or violations):
        return StatusCard("warn", "In doubt", detail)
    return StatusCard(card.tone, card.headline, detail)


def _may_have_inherited_gain(run: RunSnapshot) -> bool:
    """The log has no evaluation of a stage's initial adapter, so the first one proves no progress."""
    parent, log = run.recipe.get_parent_stage(run.current_stage.config), run.current_stage.log
    is_first_best = log.best is not None and log.best.update == log.evaluations["update"][0]
    return bool(parent and parent.kind == "nft" and is_first_best)


def _build_gain_card(stage: StageSnapshot) -> StatusCard:
    result, best = stage.result, stage.log.best
    report = result.comparison if result else None
    if result and result.has_collapsed:
        return StatusCard("bad", "No, it collapsed", f"The best update was {best.update:,}." if best else "")
    if report and report.verdict != "valid":
        card = build_comparison_card(report)
        headline = INVALID_HEADLINE if report.verdict == "invalid" else card.headline
        return StatusCard(card.tone, headline, "The final report says so.")
    if result and result.update == 0:
        return StatusCard("warn", "No further", "No update of this stage beat its initial adapter.")
    if report and report.gain:
        detail = (
            f"The final report measured a gain of {format_signed_percent(report.gain.mean)} "
            f"at update {stage.reported_update:,}."
        )
        if best and _has_declined(stage.log):
            return StatusCard(
                "warn", f"It did until update {best.update:,}", f"{detail} Later updates were worse."
            )
        return StatusCard("good", "Yes, it improved", detail)
    return _build_evaluation_card(stage.log)


def _has_declined(log: StageLog) -> bool:
    """Return whether the latest evaluation is invalid, or its whole interval is below the best one's gain."""
    if not (log.best and log.latest):
        return False
    gain, best_gain = log.latest.comparison.gain, log.best.comparison.gain
    return log.latest.comparison.verdict == "invalid" or bool(
        gain and best_gain and gain.high < best_gain.mean
    )


def _build_evaluation_card(log: StageLog) -> StatusCard:
    best, latest = log.best, log.latest
    if not latest:
        return StatusCard("plain", "Too early to tell")
    gain, verdict = latest.comparison.gain, latest.comparison.verdict
    if verdict == "invalid" or not gain:
        faults = "; ".join(latest.comparison.faults)
        detail = f"The evaluation at update {latest.update:,} is invalid: {faults}."
    else:
        latest_gain = format_signed_percent(gain.mean)
        detail = f"Gain on the selection prompts was {latest_gain} at update {latest.update:,}"
        if best and best.comparison.gain and best.update != latest.update:
            detail += f", and {format_signed_percent(best.comparison.gain.mean)} at {best.update:,}"
        detail += "."
    if best and best.comparison.verdict == "valid" and _has_declined(log):
        return StatusCard("warn", f"It did until update {best.update:,}", detail)
    if verdict == "invalid":
        return StatusCard("bad", INVALID_HEADLINE, detail)
    if verdict == "worse":
        return StatusCard("bad", "No, it is worse", detail)
    if verdict == "inconclusive" or not best:
        return StatusCard("warn", "Not clearly", f"{detail} That is within the noise.")
    if (log.evaluations["update"] > best.update).sum() >= PLATEAU_EVALUATION_COUNT:
        return StatusCard("plain", "It has plateaued", detail)
    return StatusCard("good", "Yes", detail)


def _describe_reward_trend(log: StageLog) -> tuple[bool, str]:
    """Compare the first and last quarter of the updates. Return whether the reward fell, and a sentence."""
    rewards = log.rows["reward"][np.isfinite(log.rows["reward"])]
    if not len(rewards):
        return False, "No update is done yet."
    if (window := len(rewards) // 4) < MIN_TREND_WINDOW:
        return (
            False,
            f"The mean training reward of {format_count(len(rewards), 'update')} is {rewards.mean():.2f}.",
        )
    first, last = rewards[:window], rewards[-window:]
    change = last.mean() - first.mean()
    standard_error = np.sqrt((first.var(ddof=1) + last.var(ddof=1)) / window)
    means = (
        f"from {first.mean():.2f} in the first {window:,} updates to {last.mean():.2f} in the last {window:,}"
    )
    if abs(change) <= SIGNIFICANT_STANDARD_ERRORS * standard_error:
        return False, f"The mean training reward went {means}, which may be noise."
    return change < 0, f"The mean training reward {'rose' if change > 0 else 'fell'} {means}."


def _describe_guard_violations(log: StageLog) -> str:
    violations = ", ".join(
        f"{name} {row[name]:+.0%}"
        for row in log.rows[-1:]
        for name in GUARDS
        if abs(row[name]) > COLLAPSE_THRESHOLD
    )
    return violations and f"The training rollouts are far outside a guard: {violations}."


def _build_loss_card(log: StageLog) -> StatusCard:
    losses = np.concatenate([log.rows["initial_validation_loss"], log.rows["validation_loss"]])
    losses = losses[np.isfinite(losses)]
    if len(losses) < 2:
        return StatusCard("plain", "Too early to tell", "The validation loss is computed at each checkpoint.")
    detail = f"Validation loss went from {losses[0]:.4g} to {losses[-1]:.4g}."
    if losses[-1] >= losses[0]:
        return StatusCard("bad", "No", detail)
    if losses[-1] > losses.min() + (losses[0] - losses.min()) / 10:
        return StatusCard("warn", "It has regressed", f"{detail} Its minimum was {losses.min():.4g}.")
    return StatusCard("good", "Yes, the loss fell", detail)
