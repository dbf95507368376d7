"""From a `Tracking` to a score. No network runs here, so rescoring under another preset is fast."""

from dataclasses import dataclass

from dynsc.metrics.consistency import compute_expected_metrics, compute_metrics, select_observations
from dynsc.metrics.guards import compute_mean_appearance, compute_video_guards, get_fastest_speed
from dynsc.perception.events.event_detection import detect_events
from dynsc.perception.events.gradual_events import detect_gradual_events
from dynsc.perception.presets import Preset
from dynsc.perception.tracking.tracker import Tracking
from dynsc.perception.trajectory import Trajectory
from dynsc.results import Score, Track
from dynsc.rewards.consistency import (
    NO_SUBJECTS,
    compute_guarded_reward,
    compute_paper_costs,
    compute_paper_reward,
    compute_penalties,
)


@dataclass(frozen=True)
class ScoredVideo:
    """A score, with its trajectories and the time of the video's last sampled frame."""

    score: Score
    trajectories: list[Trajectory]
    last_seconds: float

    @property
    def reward(self) -> float:
        """The guarded reward, regardless of the requested terms."""
        return compute_guarded_reward(self.score.terms)


def score_tracking(
    tracking: Tracking, preset: Preset, fingerprint: str, name: str, *, embeddings: bool = False
) -> ScoredVideo:
    """Compute the events, metrics, costs and penalties. `Scorer.score_frames` adds the weighted reward."""
    last_seconds = float(tracking.times[-1])
    trajectories = select_observations(detect_gradual_events(tracking, preset), last_seconds)
    events = [event for trajectory in trajectories for event in detect_events(trajectory, preset.mutation)]
    expected_metrics, track_count = compute_expected_metrics(trajectories, events, last_seconds)
    costs = compute_paper_costs(expected_metrics, track_count, preset.reward.scales["sr"])
    terms = {"paper": NO_SUBJECTS}
    if costs:
        motion = max(get_fastest_speed(trajectories), tracking.quality.motion)
        terms["paper"] = compute_paper_reward(costs, preset.reward.scales)
        terms |= compute_penalties(len(tracking.cuts), motion, tracking.quality, preset.reward)
    mean_embedding = compute_mean_appearance(trajectories) if embeddings else None
    score = Score(
        video=name,
        status="scored" if costs else "no_subjects",
        preset=fingerprint,
        calibrated=preset.calibrated,
        duration_seconds=round(last_seconds - tracking.times[0] + tracking.period, 3),
        sampled_fps=round(1 / tracking.period, 3),
        terms=terms,
        costs=costs or {},
        metrics=compute_metrics(trajectories, events, last_seconds),
        guards=compute_video_guards(trajectories, len(tracking.times)),
        tracks=[Track(id=t.id, label=t.label, start=t.times[0], end=t.times[-1]) for t in trajectories],
        events=sorted(events, key=lambda event: event.seconds),
        cuts=tracking.times[tracking.cuts].tolist(),
        appearance=None if mean_embedding is None else mean_embedding.tolist(),
    )
    return ScoredVideo(score, trajectories, last_seconds)
