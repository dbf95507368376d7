"""A logistic model from a window's cues to the probability of a gradual event."""

import numpy as np
from pydantic import NonNegativeFloat, field_validator

from dynsc.utils.schema import StrictModel

CUES = (
    # The subject changes.
    "unmatched",
    "unmatched_soon",
    "unmatched_replacement",
    "cycle_inconsistent",
    "matched_elsewhere",
    "colour_change",
    "embedding_change",
    "confidence_drop",
    "detector_doubt",
    # Camera motion, the frame edge and occlusion do not explain the change.
    "steady_surroundings",
    "steady_camera",
    "stays_in_frame",
    "clear_of_edge",
    "unoccluded_now",
    "unoccluded_later",
    # There is enough evidence.
    "size",
    "duration",
    "full_window",
)
"""Each is signed so that a higher value makes an event more probable. The names are stored in presets."""


class EventModel(StrictModel):
    weights: dict[str, NonNegativeFloat]
    """By cue name."""
    bias: float
    """Set so that an event is reported from a probability of 0.5."""
    scenes: tuple[str, ...] = ()
    """The scenes of the clips that it was fitted on."""

    def predict_probabilities(self, cues: np.ndarray) -> np.ndarray:
        """Return probabilities (K,) for cues (K, len(CUES))."""
        return 0.5 + 0.5 * np.tanh((cues @ [self.weights[name] for name in CUES] + self.bias) / 2)

    @field_validator("weights")
    @classmethod
    def _require_every_cue(cls, weights: dict[str, float]) -> dict[str, float]:
        if weights.keys() != set(CUES):
            raise ValueError(f"expected a weight for each of {', '.join(CUES)}, got {', '.join(weights)}")
        return weights
