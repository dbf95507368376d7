"""Text formats that the terminal output and the HTML pages share."""

from typing import Protocol

from dynsc.metrics.consistency import MIN_GLOBAL_SECONDS
from dynsc.metrics.gain import Difference, MeanChange
from dynsc.results import METRICS, Event, Score
from dynsc.utils.terminal import escape_control_characters

METRIC_DESCRIPTIONS = {
    "sr": "fraction of subjects with an event",
    "er": "events per 100 track-seconds",
    "mad": "mean distance between adjacent frames",
    "ed": "distance from start to end",
    "mrd": "mean distance from the first appearance",
    "wfd": "largest distance from the first appearance",
    "subjects": "guard: subjects per frame",
    "size": "guard: fraction of the frame",
    "motion": "guard: diagonals per second",
    "diversity": "guard: distance across videos",
    "no_subjects": "fraction of videos with none",
}
PENALTY_DESCRIPTIONS = {
    "cuts": "scene cuts",
    "stillness": "too little motion",
    "blur": "blur",
    "darkness": "darkness",
    "looping": "repeated frames",
}


class LabeledTrack(Protocol):
    @property
    def id(self) -> int: ...

    @property
    def label(self) -> str: ...


def format_number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.4f}"


def format_metric_name(name: str) -> str:
    return name.upper() if name in METRICS else name.replace("_", " ")


def format_signed_percent(fraction: float | None) -> str:
    return "n/a" if fraction is None else f"{fraction:+z.1%}"


def format_relative_change(means: MeanChange) -> str:
    return "" if means.ratio is None else format_signed_percent(means.ratio - 1)


def format_interval(difference: Difference | None) -> str:
    if not difference or difference.low is None:
        return ""
    return f"{difference.low:+z.4f} to {difference.high:+z.4f}"


def format_duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.2g} s" if seconds >= 0.01 else "0 s"
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours >= 48:
        return f"{hours // 24} days {hours % 24} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, which gets an "s" unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."


def format_track_name(track: LabeledTrack) -> str:
    return f"{escape_control_characters(track.label)} {track.id}"


def describe_event(event: Event) -> str:
    """Return the event's kind, and for a gradual event also its form, span and probability."""
    if event.form == "abrupt":
        return event.kind
    start, end = event.span
    return f"{event.kind} ({event.form}, {start:.1f} to {end:.1f} s, p {event.probability:.2f})"


def describe_problem(score: Score) -> str | None:
    """Return why a video failed, has no subjects or is penalized. None if none of these applies."""
    if score.status == "failed":
        return f"Failed: {escape_control_characters(score.error or 'unknown error')}"
    if score.status == "no_subjects":
        return _describe_missing_subjects(score)
    names = sorted(
        (name for name in PENALTY_DESCRIPTIONS if score.terms.get(name)), key=score.terms.__getitem__
    )
    penalties = ", ".join(f"{PENALTY_DESCRIPTIONS[name]} ({score.terms[name]:.2g})" for name in names)
    return f"Penalized for {penalties}" if penalties else None


def _describe_missing_subjects(score: Score) -> str:
    if not score.tracks:
        return "No subject was detected"
    period = 1 / score.sampled_fps if score.sampled_fps else 0
    longest_seconds = max(track.end - track.start for track in score.tracks) + period
    tracked = f"{format_count(len(score.tracks), 'subject')} tracked for up to {longest_seconds:.1f} s"
    if longest_seconds <= MIN_GLOBAL_SECONDS - period / 2:
        return f"{tracked}, but measuring one takes {MIN_GLOBAL_SECONDS:g} s"
    return f"{tracked}, but with too few frames in clear view to be measured"
