"""Prompt lists, and the first frames that image-to-video prompts name."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

import dynsc_configs
from dynsc.errors import DynscError, VideoError
from dynsc.utils.markdown import FENCE, PREAMBLE_LINES
from dynsc.utils.tables import CAPTION, Row, read_table, resolve_relative_path
from dynsc.video.clip import VideoLimits
from dynsc.video.images import ImageSequence

PROMPT_ALIASES = (*CAPTION, "prompt_en")
IMAGE_ALIASES = ("image_path", "image_file", "img", "first_frame")


class Prompt(NamedTuple):
    text: str
    image: Path | None = None


def read_prompts(name: str) -> list[Prompt]:
    """Read a table with a prompt column and an optional image column, or text with one prompt per line.

    Blank lines are skipped, and whitespace is collapsed.
    """
    path = dynsc_configs.resolve_path(name, "prompts")
    prompts = [
        _parse_prompt(path, row)
        for row in read_table(path, {"prompt": PROMPT_ALIASES}, {"image": IMAGE_ALIASES})
    ]
    if not prompts:
        raise DynscError(f"prompts '{name}' has no prompts in it")
    return prompts


def require_images(prompts: Iterable[Prompt], needs_image: bool) -> None:
    """Raise `DynscError` unless every prompt has an image (`needs_image`), or none has (otherwise)."""
    for text, image in prompts:
        if needs_image and not image:
            raise DynscError(
                f"the model is image-to-video, but '{text}' has no image; "
                "give a table with the columns prompt and image"
            )
        if image and not needs_image:
            raise DynscError(f"the model is text-to-video, but '{text}' has an image")


def collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def _parse_prompt(table: Path, row: Row) -> Prompt:
    text, image = collapse_whitespace(row.cells["prompt"]), row.cells["image"]
    if not text:
        raise DynscError(f"{table}, {row.location}: the prompt is empty")
    if FENCE.fullmatch(text):
        raise DynscError(
            f"{table}, {row.location}: a code fence is not a prompt; remove it, "
            f"or open it within the first {PREAMBLE_LINES} lines"
        )
    if image and not resolve_relative_path(table, image).is_file():
        raise DynscError(f"{table}, {row.location}: there is no image {resolve_relative_path(table, image)}")
    return Prompt(text, resolve_relative_path(table, image) if image else None)


def read_image(path: Path, height: int, width: int) -> np.ndarray:
    """Return RGB uint8 (height, width, 3): rotated by its EXIF orientation, resized and center-cropped."""
    try:
        [frame] = ImageSequence([path], fps=1, limits=VideoLimits())
    except VideoError as error:
        raise DynscError(f"can't use the image {path}: {error}") from error
    return np.array(ImageOps.fit(Image.fromarray(frame.pixels), (width, height), Image.Resampling.LANCZOS))
