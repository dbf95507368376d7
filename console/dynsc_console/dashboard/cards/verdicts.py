"""Cards for `Comparison.verdict`. Only a valid gain has the tone `good`."""

from dataclasses import replace

from dynsc.metrics.gain import GUARD_BAND, Comparison
from dynsc_console.dashboard.cards.status_card import StatusCard
from dynsc_console.dashboard.runs import RunSnapshot, StageSnapshot
from dynsc_console.formatting.text import format_sentence, format_signed_percent


def build_comparison_card(comparison: Comparison, *, is_final: bool = True) -> StatusCard:
    """Describe `comparison`. Unless it `is_final`, it is an evaluation on the selection prompts."""
    gain, verdict, qualifier = comparison.gain, comparison.verdict, "" if is_final else " so far"
    if verdict == "invalid" or not gain:
        detail = format_sentence("; ".join(comparison.faults))
        if gain:
            detail += f" The measured gain of {format_signed_percent(gain.mean)} does not count."
        return StatusCard("bad", f"Not valid{qualifier}", detail)
    mean, low, high = map(format_signed_percent, (gain.mean, gain.low, gain.high))
    videos = "held-out videos" if is_final else "videos of the selection prompts"
    detail = (
        f"The 95% interval is {low} to {high} on {comparison.videos:,} {videos}, "
        f"and the guards are within {GUARD_BAND:.0%}."
    )
    if verdict == "valid":
        return StatusCard("good", f"Valid{qualifier}: {mean}", detail)
    if verdict == "worse":
        return StatusCard("bad", "Worse than the base", f"It measured {mean}. {detail}")
    return StatusCard("warn", "No gain proven", f"It measured {mean}. {detail}")


def build_stage_card(stage: StageSnapshot) -> StatusCard:
    """Describe the stage's report, or else its best evaluation, or else its latest."""
    result, log, config = stage.result, stage.log, stage.config
    if config.kind == "sft":
        return StatusCard("plain", "No gain to measure", "Fine-tuning is judged by its validation loss.")
    if result and result.comparison:
        card = build_comparison_card(result.comparison)
        source = f"Measured at update {stage.reported_update:,}."
    elif log.best:
        card = build_comparison_card(log.best.comparison, is_final=False)
        source = f"The best is update {log.best.update:,}; the final report decides."
    elif log.latest:
        card = build_comparison_card(log.latest.comparison, is_final=False)
        source = f"Measured at update {log.latest.update:,}."
    else:
        first_update = stage.update_offset + min(config.evaluation.every, stage.planned_updates)
        return StatusCard(
            "plain", "Not measured yet", f"The first evaluation comes at update {first_update:,}."
        )
    return replace(card, detail=f"{card.detail} {source}")


def build_validity_card(run: RunSnapshot) -> StatusCard:
    """Describe the current stage and its retention results. If it has no verdict, add the previous one."""
    stage = run.current_stage
    card = build_stage_card(stage)
    tone, detail = card.tone, card.detail
    earlier = [
        other for other in run.stages if other.result and other.result.comparison and other is not stage
    ]
    if earlier and tone == "plain":
        detail += f" Stage {earlier[-1].name} ended as: {build_stage_card(earlier[-1]).headline.lower()}."
    for retention in stage.result.shorter if stage.result else ():
        if retention.comparison.verdict != "valid":
            tone = "warn" if tone == "good" else tone
            headline = build_comparison_card(retention.comparison).headline
            detail += f" Measured again at {retention.clip_seconds:g} s: {headline.lower()}."
    return StatusCard(tone, card.headline, detail)
