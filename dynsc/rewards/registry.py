"""The registry of reward terms. It collects `create_terms(context)` of every module in `terms/`."""

import hashlib
import math
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import import_module

from dynsc.errors import DynscError, VideoError
from dynsc.perception.presets import Preset
from dynsc.results import Score
from dynsc.rewards import terms as term_package
from dynsc.rewards.weights import TERM_NAME_PATTERN, VIDEOALIGN_TERMS, TermError, Terms, parse_weights
from dynsc.video.clip import Frame

Function = Callable[[Iterable[Frame], str | None], float]
"""A user's reward function of a video's frames and its prompt."""

OPTIONAL_TERM_REQUIREMENTS = {
    "prompt_match": "a CLIP model (dynsc serve --clip)",
    **dict.fromkeys(VIDEOALIGN_TERMS, "a VideoAlign checkpoint (dynsc serve --videoalign)"),
}


@dataclass(frozen=True)
class RewardContext:
    """The settings that terms are created from. See `Scorer`."""

    preset: Preset
    device: str
    clip: str | None = None
    functions: Mapping[str, str | Function] = field(default_factory=dict)
    videoalign: str | None = None


@dataclass(frozen=True)
class TermInput:
    """One video, as a term receives it. `video` and `frames` can be iterated repeatedly."""

    video: Iterable[Frame]
    frames: Iterable[Frame]
    """`video`, downscaled to the preset's size and subsampled to at most 16 fps."""
    prompt: str | None
    score: Score
    """Its metrics, costs and terms are set if the term has `needs_tracking`."""
    cache: dict[str, float] = field(default_factory=dict)
    """Values by term name, for terms that are computed together."""


@dataclass(frozen=True)
class Term:
    name: str
    compute_reward: Callable[[TermInput], float]
    """Higher is better. It must be thread-safe."""
    needs_prompt: bool = False
    needs_tracking: bool = False
    identity: str = ""
    """Changes with the weights or the external code that the term depends on."""


class RewardRegistry:
    """The terms that a scorer can compute, with their sorted `names` and a `fingerprint` of them all."""

    def __init__(self, context: RewardContext) -> None:
        self._terms: dict[str, Term] = {}
        for term in _discover_terms(context):
            if not TERM_NAME_PATTERN.fullmatch(term.name):
                raise DynscError(f"a term's name must be lowercase letters, digits and _, got '{term.name}'")
            if self._terms.setdefault(term.name, term) is not term:
                raise DynscError(f"a term named '{term.name}' already exists; choose another name")
        self.names = sorted(self._terms)
        identities = [(name, self._terms[name].identity) for name in self.names]
        self.fingerprint = hashlib.sha256(repr(identities).encode()).hexdigest()[:8]

    def select_terms(self, terms: Terms, *, prompted: bool) -> dict[str, float]:
        """Return the weights by name. Raise `TermError` for an unknown term, or one that lacks its prompt."""
        weights = parse_weights(terms)
        for name in weights:
            if name not in self._terms:
                requirement = OPTIONAL_TERM_REQUIREMENTS.get(name)
                hint = f"; it needs {requirement}" if requirement else ""
                raise TermError(f"no term '{name}'{hint}; known: {', '.join(self.names)}")
            if self._terms[name].needs_prompt and not prompted:
                raise TermError(f"the term '{name}' needs a prompt")
        return weights

    def needs_tracking(self, names: Iterable[str]) -> bool:
        return any(self._terms[name].needs_tracking for name in names)

    def compute_reward(self, name: str, sample: TermInput) -> float:
        """Return one term's unweighted value. Raise `VideoError` if it is not finite."""
        value = float(self._terms[name].compute_reward(sample))
        if not math.isfinite(value):
            raise VideoError(f"the term '{name}' returned {value}, expected a finite number")
        return value


def _discover_terms(context: RewardContext) -> Iterator[Term]:
    for module in pkgutil.iter_modules(term_package.__path__):
        yield from import_module(f"{term_package.__name__}.{module.name}").create_terms(context)
