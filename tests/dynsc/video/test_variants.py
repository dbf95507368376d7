"""However a clip is stored, it scores as the clean one does, and a complete file is never rejected."""

import struct
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from dynsc import Video
from dynsc.video.decode import decode_frames, open_container
from dynsc.video.search import list_videos
from dynsc.video.sources import open_video
from dynsc.video.truncation import demux_complete
from tests.dynsc.video.files import CLIP, FILES, save_video_file
from tests.support.drawing import RED, create_vanishing_shapes, render_video

BT709, BT601 = ("ITU709", 1), ("ITU601", 6)
SEE_THROUGH = np.concatenate([CLIP.frames, np.full_like(CLIP.frames[..., :1], 128)], axis=-1)
VARIANTS = {
    **{
        name: dict(zip(("codec", "pixel_format", "options"), how, strict=True))
        for name, how in FILES.items()
        if name != "a.gif"
    },
    **{
        f"turned{90 * k}.mp4": {"frames": np.rot90(CLIP.frames, -k, (1, 2)), "rotation": 90 * k}
        for k in (1, 2, 3)
    },
    "bt709.mp4": {"matrix": BT709},
    "bt601.mp4": {"matrix": BT601},
    "bt709_full_ten_bit.mp4": {"matrix": BT709, "full_range": True, "pixel_format": "yuv420p10le"},
    "full_range.webm": {"codec": "libvpx-vp9", "matrix": BT601, "full_range": True},
    "alpha.mov": {"codec": "qtrle", "pixel_format": "argb", "frames": SEE_THROUGH},
    "alpha.mkv": {"codec": "ffv1", "pixel_format": "yuva420p", "frames": SEE_THROUGH},
    "sound.mp4": {"audio_seconds": 8},
    "sound.mkv": {"audio_seconds": 2},
    "late.mp4": {"ticks": range(200, 301)},
    "late.mkv": {"ticks": range(200, 301)},
    "late.avi": {"codec": "mjpeg", "pixel_format": "yuvj420p", "ticks": range(200, 301)},
    "no_duration.webm": {"codec": "libvpx-vp9", "options": {"live": "1"}},
    "held.mp4": {"last_ticks": 60},
    "held.mkv": {"last_ticks": 60},
    "held.avi": {"codec": "mjpeg", "pixel_format": "yuvj420p", "last_ticks": 60},
}


def assert_scores_alike(score, clean):
    assert (score.status, score.error) == ("scored", None)
    assert [(event.track, event.kind) for event in score.events] == [(2, "disappearance")]
    assert score.events[0].seconds == pytest.approx(clean.events[0].seconds, abs=0.06)
    assert len(score.tracks) == len(clean.tracks)
    assert score.guards.motion == pytest.approx(clean.guards.motion, rel=0.03)
    assert score.reward == pytest.approx(clean.reward, abs=0.03)


def read_times(path):
    return [frame.seconds for frame in open_video(path)]


@pytest.fixture(scope="module")
def clean(shapes):
    return shapes.score(CLIP)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.slow
def test_variant_has_the_clean_clips_times_colors_and_score(tmp_path, shapes, clean, name):
    path = save_video_file(tmp_path / name, **VARIANTS[name])
    times, pixels = zip(*open_video(path), strict=True)
    assert times == pytest.approx(np.arange(101) / 20, abs=1e-3)
    red = np.stack(pixels)[(CLIP.frames == RED).all(-1)]
    assert np.median(red, axis=0) == pytest.approx(RED, abs=3)
    assert_scores_alike(shapes.score(path), clean)


@pytest.mark.parametrize("name", ["a.mp4", "fragmented.mp4", "a.mkv", "a.webm", "a.avi"])
@pytest.mark.slow
def test_variable_frame_rate_is_read_by_timestamp(tmp_path, shapes, clean, name):
    ticks = [*range(0, 120), *range(120, 240, 3), *range(240, 301, 2)]
    frames = render_video(create_vanishing_shapes, size=(128, 96), fps=60).frames[ticks]
    path = save_video_file(tmp_path / name, *FILES[name], frames, ticks=ticks, rate=60)
    assert read_times(path) == pytest.approx(np.array(ticks) / 60, abs=1e-3)
    assert_scores_alike(shapes.score(path), clean)


@pytest.mark.parametrize("name", ["a.mkv", "a.webm"])
def test_odd_frame_sizes_are_decoded(tmp_path, shapes, name):
    odd = render_video(create_vanishing_shapes, size=(127, 95), fps=20)
    path = save_video_file(tmp_path / name, *FILES[name], odd.frames)
    assert next(iter(open_video(path))).pixels.shape == (95, 127, 3)
    assert_scores_alike(shapes.score(path), shapes.score(odd))


@pytest.mark.parametrize(
    ("codec", "pixel_format"), [("ffv1", "gray"), ("ffv1", "gray16le"), ("libx264", "gray")]
)
@pytest.mark.slow
def test_grayscale_video_is_decoded(tmp_path, shapes, codec, pixel_format):
    gray = Video(CLIP.frames.max(-1, keepdims=True).repeat(3, -1), 20)
    path = save_video_file(
        tmp_path / "a.mkv", codec, pixel_format, frames=gray.frames, matrix=BT601, full_range=True
    )
    assert (
        np.abs(np.stack([frame.pixels for frame in open_video(path)]) - gray.frames.astype(int)).mean() < 1.5
    )
    assert_scores_alike(shapes.score(path), shapes.score(gray))


def test_gif_with_a_custom_palette_is_decoded(tmp_path, shapes, clean):
    first, *rest = map(Image.fromarray, CLIP.frames)
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest, duration=50)
    assert_scores_alike(shapes.score(tmp_path / "a.gif"), clean)


def test_edit_list_hides_the_frames_before_the_start(tmp_path):
    frames = list(open_video(save_video_file(tmp_path / "a.mp4", ticks=range(-30, 71))))
    assert [frame.seconds for frame in frames] == pytest.approx(np.arange(71) / 20)
    assert np.abs(frames[0].pixels - CLIP.frames[30].astype(int)).mean() < 3


@pytest.mark.parametrize("name", ["a.mp4", "fragmented.mp4", "a.mkv", "a.webm"])
def test_long_pauses_are_not_truncation(tmp_path, name):
    ticks = np.random.default_rng(0).choice([1, 2, 40], 30).cumsum()
    path = save_video_file(tmp_path / name, *FILES[name], CLIP.frames[:30], ticks=ticks)
    assert read_times(path) == pytest.approx((ticks - ticks[0]) / 20, abs=1e-3)


def test_slow_files_last_frame_needs_no_stored_duration(tmp_path):
    path = save_video_file(tmp_path / "a.webm", *FILES["a.webm"], CLIP.frames[:3], ticks=[0, 20, 40])
    stored, whole = struct.pack(">d", 2050), struct.pack(">d", 3000)
    assert path.read_bytes().count(stored) == 1
    path.write_bytes(path.read_bytes().replace(stored, whole))
    assert read_times(path) == [0, 1, 2]


@pytest.mark.parametrize(("name", "container"), [("a.avi", "avi"), ("a.webm", "webm"), ("a.mkv", "matroska")])
def test_file_written_to_a_pipe_is_not_truncated(tmp_path, name, container):
    with (tmp_path / name).open("wb") as file:
        save_video_file(SimpleNamespace(write=file.write), *FILES[name], container=container)
    assert read_times(tmp_path / name) == pytest.approx(np.arange(101) / 20, abs=1e-3)


@pytest.mark.slow
def test_real_clips_are_not_truncated(clips):
    """The frames are not converted to RGB, which would triple the time."""
    for path in list_videos(clips):
        with open_container(path) as (
            container,
            stream,
        ):
            times = [
                frame.seconds for frame in decode_frames(demux_complete(path, container, stream), stream)
            ]
        assert len(times) > 1 and (np.diff(times) > 0).all(), path
