"""Argument types and checks that the API's functions share. The command line imports it at startup."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal, get_args

from dynsc.errors import DynscError

MAX_SEED = 2**63 - 1

Dtype = Literal["float32", "bfloat16"]
ExportFormat = Literal["diffusers", "comfyui", "merged"]
ProgressFactory = Callable[[int], AbstractContextManager[Callable[[int, str], None]]]
"""Takes the total number of items, and yields a callback that takes the completed count and a status."""


def convert_to_strings(values: str | Path | Iterable[str | Path] | None) -> list[str]:
    """Return a list of strings. A single string or path is one element, not an iterable of characters."""
    if values is None:
        return []
    return [str(values)] if isinstance(values, str | Path) else list(map(str, values))


def require_choice(name: str, value: str | None, literal_type: Any) -> None:
    """Raise `DynscError` unless `value` is None or one of the values of `literal_type`."""
    if value is not None and value not in get_args(literal_type):
        raise DynscError(f"--{name} must be one of {', '.join(get_args(literal_type))}, not {value!r}")


def require_integer(name: str, value: int | None, minimum: int, maximum: float = math.inf) -> None:
    """Raise `DynscError` unless `value` is None or an integer in [`minimum`, `maximum`]."""
    if value is not None and not (hasattr(value, "__index__") and minimum <= value <= maximum):
        bounds = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise DynscError(f"--{name} must be an integer {bounds}, not {value!r}")


def require_positive(name: str, value: float | None) -> None:
    """Raise `DynscError` unless `value` is None or a positive, finite number."""
    if value is not None and not (hasattr(value, "__float__") and 0 < value < math.inf):
        raise DynscError(f"--{name} must be a positive number, not {value!r}")
