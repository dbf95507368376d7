"""The base class of typed settings and messages, and flattening of nested mappings."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator


class StrictModel(BaseModel):
    """Immutable and finite. An unknown key is an error that suggests the nearest known one."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                nearest = get_close_matches(str(key).lower(), cls.model_fields, n=1, cutoff=0.5)
                hint = f"did you mean '{nearest[0]}'?" if nearest else f"known: {', '.join(cls.model_fields)}"
                raise ValueError(f"unknown key '{key}'; {hint}")
        return data


def flatten_mapping(values: Mapping[Any, Any], separator: str) -> Iterator[tuple[str, Any]]:
    """Yield each leaf value with its path, such as `evaluation/gain/mean`."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from (
                (f"{key}{separator}{path}", inner) for path, inner in flatten_mapping(value, separator)
            )
        else:
            yield str(key), value
