"""Reading images as one video."""

import base64
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from natsort import natsort_keygen, ns
from PIL import Image, ImageOps

from dynsc.errors import VideoError, VideoTooLargeError, get_first_line
from dynsc.video.arrays import VideoArgumentError, convert_image
from dynsc.video.clip import Frame, VideoLimits, check_fps

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")
FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF")
WEBP_ANIMATION_FLAG = 0x02

get_natural_sort_key = natsort_keygen(alg=ns.PATH | ns.IGNORECASE)
"""A sort key that puts frame2 before frame10."""


def list_visible_entries(directory: Path) -> list[Path]:
    """Return the entries in natural order, without hidden files such as macOS's `._` files."""
    return sorted(
        (path for path in sorted(directory.iterdir()) if not path.name.startswith(".")),
        key=get_natural_sort_key,
    )


def is_animation(path: Path) -> bool:
    """Whether a file is an animated WebP or PNG, which is a video and not a frame."""
    if path.suffix.lower() not in (".webp", ".png") or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            header = file.read(21)
            if header[8:16] == b"WEBPVP8X":  # Pillow can't open a truncated WebP to report this flag
                return bool(int.from_bytes(header[20:]) & WEBP_ANIMATION_FLAG)
            with Image.open(file, formats=["PNG"]) as image:
                return getattr(image, "is_animated", False)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):  # fmt: skip
        return False  # reading it as a frame reports the cause


def list_images(directory: Path) -> list[Path]:
    return [
        path
        for path in list_visible_entries(directory)
        if path.suffix.lower() in IMAGE_SUFFIXES and not path.is_dir()
    ]


@dataclass(frozen=True)
class Base64Image:
    name: str
    text: str


@dataclass(frozen=True)
class ImageSequence:
    """Reads again on each iteration, so memory does not grow with the video's length."""

    files: Sequence[Path | Base64Image]
    fps: float
    limits: VideoLimits

    def __post_init__(self) -> None:
        check_fps(self.fps)
        if not self.files:
            raise VideoError("the video has no frames")

    def check_size(self) -> None:
        """Check the limits on the first frame, whose size all frames must have."""
        self._read_image(self.files[0])

    def __iter__(self) -> Iterator[Frame]:
        expected_size = None
        for index, file in enumerate(self.files):
            pixels = self._read_image(file)
            size = f"{pixels.shape[1]}x{pixels.shape[0]}"
            expected_size = expected_size or size
            if size != expected_size:
                raise VideoError(
                    f"the frames differ in size: {self.files[0].name} is {expected_size} "
                    f"and {file.name} is {size}"
                )
            yield Frame(index / self.fps, pixels)

    def _read_image(self, file: Path | Base64Image) -> np.ndarray:
        try:
            source = file if isinstance(file, Path) else io.BytesIO(base64.b64decode(file.text))
            with Image.open(source, formats=FORMATS) as image:
                # A camera's MPO holds previews and depth maps of one picture.
                if getattr(image, "is_animated", False) and image.format != "MPO":
                    raise VideoError(f"{file.name} holds several frames, expected a still image")
                self.limits.validate_size(len(self.files), image.height, image.width)
                return convert_image(ImageOps.exif_transpose(image))
        except Image.DecompressionBombError as error:
            raise VideoTooLargeError(
                f"the frame {file.name} can't be read ({get_first_line(error)})"
            ) from error
        except (OSError, SyntaxError, ValueError, VideoArgumentError) as error:
            raise VideoError(f"the frame {file.name} can't be read ({get_first_line(error)})") from error
