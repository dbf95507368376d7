"""The value that every card builder returns."""

from dataclasses import dataclass
from typing import Literal

Tone = Literal["good", "warn", "bad", "plain"]


@dataclass(frozen=True)
class StatusCard:
    tone: Tone
    """The CSS class that colors the card."""
    headline: str
    detail: str = ""
