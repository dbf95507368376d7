"""A selection of reward terms and their weights, written as in `dynsc,motion=0.5`."""

import math
import re
from collections.abc import Mapping

from dynsc.errors import DynscError

DEFAULT_TERMS = "dynsc"
VIDEOALIGN_TERMS = ("videoalign", "videoalign_vq", "videoalign_mq", "videoalign_ta")
MAX_WEIGHT = 10**6
TERM_NAME_PATTERN = re.compile(r"[a-z][a-z0-9_]*")

Terms = str | Mapping[str, float]


class TermError(DynscError):
    """The requested terms are invalid, independently of the video."""


def parse_weights(terms: Terms) -> dict[str, float]:
    """Return the weights by lowercase term name. The default weight is 1."""
    if isinstance(terms, str):
        parts = [re.split("[=:]", part, maxsplit=1) for part in terms.split(",") if part.strip()]
        pairs: list[tuple[str, str | float]] = [(name, rest[0] if rest else 1) for name, *rest in parts]
    else:
        pairs = list(terms.items())
    weights: dict[str, float] = {}
    for raw_name, weight in pairs:
        name = raw_name.strip().lower()
        if not TERM_NAME_PATTERN.fullmatch(name):
            raise TermError(f"no term '{raw_name}'; write terms as in dynsc,motion=0.5")
        if name in weights:
            raise TermError(f"the term '{name}' is named twice")
        try:
            weights[name] = float(weight)
        except (TypeError, ValueError):  # fmt: skip
            weights[name] = math.nan
        if not abs(weights[name]) <= MAX_WEIGHT:
            raise TermError(f"the weight of '{name}' must be a number within ±{MAX_WEIGHT:,}, not '{weight}'")
    if not weights:
        raise TermError("name at least one term")
    return weights


def format_weights(terms: Terms) -> str:
    """The inverse of `parse_weights`."""
    weights = parse_weights(terms)
    return ",".join(name if weight == 1 else f"{name}={weight!r}" for name, weight in weights.items())
