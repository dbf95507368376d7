"""Errors whose message is written for the user."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class DynscError(Exception):
    """An error that the user can correct. The message names the cause."""


class VideoError(DynscError):
    """A video can't be read."""


class VideoTooLargeError(VideoError):
    """A video exceeds a documented limit."""


def get_first_line(error: BaseException) -> str:
    """Return the first line of the error's message, or its type's name if that is empty."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def list_validation_errors(error: "ValidationError") -> list[str]:
    """Return `key: message` for each invalid key."""
    pairs = (
        (".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, "))
        for problem in error.errors()
    )
    return [f"{key}: {message}" if key else message for key, message in pairs]
