import os
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from dynsc import DynscError, Video
from dynsc.errors import VideoError, VideoTooLargeError
from dynsc.video.arrays import VideoArgumentError
from dynsc.video.clip import VideoLimits
from dynsc.video.sources import open_video, split_batch

FRAMES = np.random.default_rng(0).integers(0, 256, (5, 18, 24, 3), np.uint8)
FLOATS = FRAMES / np.float32(255)
TENSOR = torch.from_numpy(FLOATS).permute(0, 3, 1, 2)
IMAGES = [Image.fromarray(frame) for frame in FRAMES]
FORMS = {
    "uint8": FRAMES,
    "uint8 channels first": FRAMES.transpose(0, 3, 1, 2),
    "float16": FLOATS.astype(np.float16),
    "float32": FLOATS,
    "float64": FRAMES / 255,
    "uint8 tensor": torch.from_numpy(FRAMES),
    "tensor": TENSOR,
    "tensor channels before time": TENSOR.transpose(0, 1),
    "tensor requiring grad": TENSOR.clone().requires_grad_(),
    "PIL images": IMAGES,
    "RGBA images": [image.convert("RGBA") for image in IMAGES],
    "list of arrays": list(FLOATS),
    "tuple of tensors": tuple(TENSOR),
}


@pytest.mark.parametrize("name", FORMS)
def test_pipeline_output_converts_exactly(name):
    frames = FORMS[name]
    batch_of_one = frames[None] if hasattr(frames, "shape") else [frames]
    for video in (Video(frames, 8), open_video(frames, 8), open_video(batch_of_one, 8)):
        assert video.frames.dtype == np.uint8
        assert np.array_equal(video.frames, FRAMES)


def test_bfloat16_converts_within_its_precision():
    assert np.abs(Video(TENSOR.bfloat16(), 8).frames - FRAMES.astype(int)).max() <= 1


def test_list_of_three_channel_first_frames_is_not_ambiguous():
    assert np.array_equal(Video(list(TENSOR[:3]), 8).frames, FRAMES[:3])


def test_small_overshoot_is_clamped():
    frames = np.where(FRAMES > 127, 1.02, -0.02)
    assert np.array_equal(Video(frames, 8).frames, 255 * (FRAMES > 127))


def test_uint8_array_is_not_copied():
    assert np.shares_memory(Video(FRAMES, 8).frames, FRAMES)


@pytest.mark.parametrize(
    ("frames", "fps", "cause"),
    [
        (FRAMES, None, "give fps"),
        (FRAMES, float("nan"), "positive"),
        (FRAMES, "16", "positive number, not '16'"),
        (FLOATS * 2 - 1, 8, r"\[0, 1\], but have values from -1 to 1"),
        (FLOATS * 255, 8, "from 0 to 255"),
        (FRAMES.astype(np.int64), 8, "not int64"),
        (TENSOR[:3], 8, r"could be \(T, 3, H, W\) or \(3, T, H, W\)"),
        (FRAMES[0], 8, r"not \(18, 24, 3\)"),
        (FRAMES[..., :1], 8, r"\(T, H, W, 3\)"),
        (FRAMES[:0], 8, r"\(T, H, W, 3\)"),
        ([], 8, r"\(T, H, W, 3\)"),
        (np.stack([FRAMES] * 2), 8, "batch of 2 videos"),
        ([IMAGES] * 2, 8, "batch of 2 videos"),
        ([*IMAGES, IMAGES[0].resize((32, 32))], 8, r"frame 5 has the shape \(32, 32, 3\)"),
        (["a.mp4"], 8, "not str"),
        (None, 8, "not NoneType"),
        (b"bytes", 8, "not bytes"),
        (SimpleNamespace(frames=[IMAGES]), 8, "`frames` attribute"),
    ],
)
def test_programming_error_raises_instead_of_failing_the_score(shapes, frames, fps, cause):
    with pytest.raises(VideoArgumentError, match=cause) as raised:
        shapes.score(frames, fps)
    assert isinstance(raised.value, DynscError) and not isinstance(raised.value, VideoError)


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        (np.where(FRAMES == 7, np.nan, FLOATS), "NaN"),
        (FRAMES[:, :4], "too small"),
        (
            np.broadcast_to(np.uint8(0), (2, 16, 500_000, 3)),
            "500000x16 exceed .* limit of 32:1",
        ),
        (np.broadcast_to(np.uint8(0), (2, 513, 16, 3)), "aspect ratio"),
    ],
)
def test_invalid_content_fails_the_score(shapes, frames, cause):
    score = shapes.score(frames, 8)
    assert score.status == "failed" and re.search(cause, score.error)


def test_aspect_ratio_at_the_limit_is_scored(shapes):
    assert shapes.score(np.zeros((3, 16, 512, 3), np.uint8), 8).status == "no_subjects"


def test_limits_apply_before_conversion():
    with pytest.raises(VideoTooLargeError, match="100 frames"):
        open_video(np.broadcast_to(np.float32(0), (10**9, 3, 720, 1280)), 8, VideoLimits(frames=100))


def test_npy_content_is_converted_or_fails_but_missing_fps_raises(tmp_path, shapes):
    path = tmp_path / "a.npy"
    np.save(path, FLOATS[None])
    assert np.array_equal(open_video(path, 8).frames, FRAMES)
    with pytest.raises(VideoArgumentError, match="give fps"):
        shapes.score(path)
    np.save(path, FRAMES.astype(np.int64))
    assert "int64" in shapes.score(path, 8).error


def test_pipe_is_refused_without_blocking(tmp_path, shapes):
    os.mkfifo(tmp_path / "a.webm")
    assert "a pipe can't be read twice" in shapes.score(tmp_path / "a.webm").error


@pytest.mark.parametrize(
    "batch", [np.stack([FLOATS] * 2), torch.stack([TENSOR] * 2), [IMAGES, FRAMES], iter([TENSOR, IMAGES])]
)
def test_batch_splits_into_videos(batch):
    assert np.array_equal([open_video(video, 8).frames for video in split_batch(batch)], [FRAMES] * 2)


def test_batch_may_be_empty_or_hold_paths():
    assert split_batch([]) == []
    assert split_batch(("a.mp4", "b.mp4")) == ["a.mp4", "b.mp4"]


@pytest.mark.parametrize("video", ["a.mp4", FRAMES, TENSOR, IMAGES, Video(FRAMES, 8), None])
def test_single_video_is_not_a_batch(video):
    with pytest.raises(VideoArgumentError, match="put a single video in a list"):
        split_batch(video)


@pytest.mark.slow
def test_sources_do_not_import_torch():
    code = "import sys, dynsc.video.sources; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
