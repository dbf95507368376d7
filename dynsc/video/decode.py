"""Reading a video file frame by frame."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import Interpolation, VideoReformatter

from dynsc.errors import VideoError, VideoTooLargeError
from dynsc.video.clip import DEFAULT_LIMITS, Frame, VideoLimits
from dynsc.video.truncation import demux_complete

# Only containers that hold their own frames: a playlist would make FFmpeg open other files or URLs.
CONTAINERS = "mov,matroska,avi,gif,webp_anim,apng"
EXACT_INTERPOLATION = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


class DecodedFrame(NamedTuple):
    seconds: float
    """On the file's own clock, which need not start at 0."""
    frame: av.VideoFrame
    pixel_aspect: float
    """A pixel's width over its height."""


@dataclass(frozen=True)
class VideoFile:
    """Decodes again on each iteration, so memory does not grow with the video's length."""

    path: Path
    limits: VideoLimits

    def check_size(self) -> None:
        """Count the frames without decoding them, since many containers don't give their number."""
        with open_container(self.path, self.limits) as (container, stream):
            packets = (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)
            for frame_count, _ in enumerate(packets, start=1):
                self.limits.validate_size(frame_count, stream.cctx.height, stream.cctx.width)

    def __iter__(self) -> Iterator[Frame]:
        with open_container(self.path, self.limits) as (container, stream):
            reformatter, start, frame_count = VideoReformatter(), 0.0, 0
            for seconds, frame, _ in decode_frames(demux_complete(self.path, container, stream), stream):
                frame_count += 1
                self.limits.validate_size(frame_count, frame.height, frame.width)
                if frame_count == 1:
                    start, size = seconds, (frame.width, frame.height)
                elif frame_count == 2 and _is_avi(
                    stream
                ):  # it stores a late start as a gap after the first frame
                    start = max(start, seconds - _get_frame_period(stream))
                rgb = reformatter.reformat(frame, *size, "rgb24", interpolation=EXACT_INTERPOLATION)
                yield Frame(seconds - start, np.rot90(rgb.to_ndarray(), round(frame.rotation / 90)))
            if not frame_count:
                raise VideoError("the file has no frames")


@contextmanager
def open_container(
    path: Path, limits: VideoLimits = DEFAULT_LIMITS
) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Yield the opened file, and its first video stream that is not cover art."""
    # A header can understate the frames' size, so the decoders get a limit too, with room for padding.
    decoder_options = {"max_pixels": str(int(min(2 * limits.frame_pixels, 2**31 - 1)))}
    options = {"format_whitelist": CONTAINERS}
    try:
        with (
            path.open("rb") as file,
            av.open(file, "r", options=decoder_options, container_options=options) as container,
        ):
            streams = (
                each for each in container.streams.video if not each.disposition & Disposition.attached_pic
            )
            stream = next(streams, None)
            if stream is None or stream.cctx is None:
                raise VideoError("no video stream can be decoded: the file has none, or is damaged")
            stream.cctx.options = {**decoder_options}
            if container.format.name == "webp_anim":  # probing leaves the size of a frame's changed region
                stream.cctx.width, stream.cctx.height = _read_webp_canvas_size(path)
            if not stream.cctx.width:  # the decoder rejected the first frame
                raise VideoTooLargeError(
                    f"the first frame has more than {limits.frame_pixels:,.0f} pixels, or is damaged"
                )
            # An AVI's count includes repeats, and is a huge placeholder if it was written to a pipe.
            limits.validate_size(
                0 if _is_avi(stream) else stream.frames, stream.cctx.height, stream.cctx.width
            )
            yield container, stream
    except av.FFmpegError as error:
        raise VideoError(
            f"truncated, damaged or not an mp4, mov, webm, mkv, avi, gif, "
            f"animated webp or apng ({error.strerror})"
        ) from error


def decode_frames(packets: Iterable[av.Packet], stream: av.VideoStream) -> Iterator[DecodedFrame]:
    """Decode `packets`. A frame's time does not depend on where decoding started."""
    # AVI stores no presentation times, but the packet that outputs a frame has a time in display order.
    uses_dts, period, time_base = _is_avi(stream), _get_frame_period(stream), stream.time_base or 0
    seconds, pixel_aspect = -period, float(stream.sample_aspect_ratio or 1)
    for packet in packets:
        for frame in stream.decode(packet):
            if packet.is_corrupt or frame.is_corrupt:
                raise VideoError(f"truncated or damaged near {max(seconds, 0):.1f} s")
            timestamp = frame.dts if uses_dts else frame.pts
            seconds = seconds + period if timestamp is None else float(timestamp * time_base)
            yield DecodedFrame(seconds, frame, pixel_aspect)


def _read_webp_canvas_size(path: Path) -> tuple[int, int]:
    with path.open("rb") as file:
        header = file.read(30)
    return 1 + int.from_bytes(header[24:27], "little"), 1 + int.from_bytes(header[27:30], "little")


def _is_avi(stream: av.VideoStream) -> bool:
    return stream.container.format.name == "avi"


def _get_frame_period(stream: av.VideoStream) -> float:
    return 1 / float(stream.guessed_rate or 25)
