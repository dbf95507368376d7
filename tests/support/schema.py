"""The keys of a settings class."""

import typing

from pydantic import BaseModel

REQUIRED = object()


def list_keys(model, defaults=None, prefix=""):
    """Each dotted key, with its default or `REQUIRED`."""
    for name, field in model.model_fields.items():
        default = getattr(defaults, name) if defaults else field.default
        if typing.get_origin(field.annotation) is None and issubclass(field.annotation, BaseModel):
            yield from list_keys(
                field.annotation, None if field.is_required() else default, f"{prefix}{name}."
            )
        else:
            yield prefix + name, REQUIRED if field.is_required() else default
