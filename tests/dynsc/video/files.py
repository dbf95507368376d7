"""One clip, and the many ways of writing it to a file."""

from fractions import Fraction

import av
import numpy as np

from tests.support.drawing import create_vanishing_shapes, render_video

CLIP = render_video(create_vanishing_shapes, size=(128, 96), fps=20)
FILES = {
    "a.mp4": ("libx264", "yuv420p", {}),
    "streamable.mp4": ("libx264", "yuv420p", {"movflags": "faststart"}),
    "fragmented.mp4": ("libx264", "yuv420p", {"movflags": "frag_keyframe+empty_moov"}),
    "ten_bit.mov": ("libx264", "yuv420p10le", {}),
    "full_range.mp4": ("libx264", "yuvj420p", {}),
    "a.mkv": ("libx264", "yuv444p", {}),
    "a.webm": ("libvpx-vp9", "yuv420p", {}),
    "a.avi": ("mjpeg", "yuvj420p", {}),
    "b_frames.avi": ("libx264", "yuv420p", {}),
    "a.gif": ("gif", "rgb8", {}),
}


def save_video_file(
    target,
    codec="libx264",
    pixel_format="yuv420p",
    options=None,
    frames=CLIP.frames,
    rotation=0,
    audio_seconds=0,
    *,
    ticks=None,
    rate=20,
    last_ticks=None,
    matrix=None,
    full_range=False,
    container=None,
    title=None,
):
    """Frame i is shown at `ticks[i] / rate` seconds. `matrix` is a name for converting and a tag to store."""
    with av.open(target, "w", container, options) as container_file:
        stream = container_file.add_stream(
            codec, rate, width=frames.shape[2], height=frames.shape[1], pix_fmt=pixel_format
        )
        if title:
            container_file.metadata["title"] = stream.metadata["title"] = title
        if codec == "mjpeg":
            stream.cctx.qmax = 2
        if rotation:
            stream.set_display_rotation(rotation)
        if matrix:
            stream.cctx.colorspace = matrix[1]
            stream.cctx.color_range = 2 if full_range else 1
        if audio_seconds:
            sound = container_file.add_stream("aac", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(
                np.zeros((1, 8000 * audio_seconds), np.float32), "fltp", "mono"
            )
            silence.sample_rate, silence.pts = 8000, 0
            container_file.mux(sound.encode(silence) + sound.encode(None))
        packets = []
        for tick, pixels in zip(range(len(frames)) if ticks is None else ticks, frames, strict=True):
            layout = "rgba" if pixels.shape[-1] == 4 else "rgb24"
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format=layout)
            if matrix:
                frame = frame.reformat(
                    format=pixel_format,
                    dst_colorspace=matrix[0],
                    dst_color_range="JPEG" if full_range else "MPEG",
                )
            frame.pts, frame.time_base = int(tick), Fraction(1, rate)
            packets += stream.encode(frame)
        packets += stream.encode(None)
        if last_ticks:
            packets[-1].duration = last_ticks
        container_file.mux(packets)
    return target
