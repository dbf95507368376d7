"""Detecting policy collapse from a held-out evaluation, as distinct from a small constraint violation."""

from dynsc.metrics.gain import GUARD_BAND, Comparison

MIN_VIDEO_COUNT = 20
"""With fewer videos the bootstrap intervals are too narrow to justify stopping a run."""
COLLAPSE_THRESHOLD = 2 * GUARD_BAND


def list_collapse_signs(comparison: Comparison) -> list[str]:
    """Describe each measure that is past `COLLAPSE_THRESHOLD`: with its whole interval, if it has one."""
    if comparison.videos < MIN_VIDEO_COUNT:
        return []
    signs = []
    for name in ("subjects", "size", "motion"):
        change = comparison.differences.get(name)
        if not change or change.low is None or change.high is None:
            continue
        if max(change.low, -change.high) > COLLAPSE_THRESHOLD * change.base > 0:
            signs.append(f"{name} changed by {change.mean / change.base:+.0%}")
    diversity = comparison.guards["diversity"]
    if diversity is not None and diversity < 1 - COLLAPSE_THRESHOLD:
        signs.append(f"diversity fell by {1 - diversity:.0%}")
    no_subjects = comparison.means["no_subjects"]
    if (no_subjects.trained or 0) - (no_subjects.base or 0) > COLLAPSE_THRESHOLD:
        signs.append(f"videos with no subjects rose from {no_subjects.base:.0%} to {no_subjects.trained:.0%}")
    if comparison.gain and comparison.gain.high < -COLLAPSE_THRESHOLD:
        signs.append(f"the six metrics are {-comparison.gain.mean:.0%} worse")
    return signs
