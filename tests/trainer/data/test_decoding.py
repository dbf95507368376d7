import math
from fractions import Fraction
from threading import Event

import av
import numpy as np
import pytest

from dynsc.config.model import ClipShape
from dynsc.video.sources import open_video
from dynsc_trainer.data import decoding
from dynsc_trainer.data.decoding import read_clip
from dynsc_trainer.data.identity import identify_file
from dynsc_trainer.data.scanning import scan_file
from tests.dynsc.video.files import FILES, save_video_file
from tests.support.footage import create_numbered_frames, read_frame_numbers

SHAPE = ClipShape(frames=9, height=48, width=64, fps=10)
OPEN_GOP_FILES = {
    "open.mp4": ("libx264", {"x264-params": "open-gop=1:keyint=12:bframes=3:b-adapt=0:scenecut=0"}),
    "open.mkv": ("libx264", {"x264-params": "open-gop=1:keyint=12:bframes=3:b-adapt=0:scenecut=0"}),
    "open.avi": ("mpeg4", {"g": "12", "bf": "2"}),
}


def scan_video(path):
    directory = path.parent / "scans"
    return scan_file(path, identify_file(path, directory).digest, directory, Event())


def encode_video(path, codec, options, frames, pixel_aspect=1):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 20, options, width=frames.shape[2], height=frames.shape[1])
        stream.cctx.sample_aspect_ratio = Fraction(pixel_aspect)
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode(None))
    return path


@pytest.mark.parametrize("name", [*FILES, *OPEN_GOP_FILES])
def test_every_container_gives_the_same_cuts_and_the_same_frames_after_a_seek(tmp_path, name):
    frames, path = create_numbered_frames(90, cuts=[50]), tmp_path / name
    save_video_file(path, *FILES[name], frames) if name in FILES else encode_video(
        path, *OPEN_GOP_FILES[name], frames
    )
    origin, cut, end = scan_video(path).borders
    assert (cut - origin, end - origin) == pytest.approx((2.5, 4.5))
    for first in (0, 10, 11, 12, 23, 33, 50, 59, 73):
        clip = read_clip(path, origin + first / 20, math.inf, SHAPE)
        assert read_frame_numbers(clip) == list(range(first, first + 17, 2))
    assert read_frame_numbers(read_clip(path, origin + 34 / 20, cut, SHAPE))[-2:] == [48, 49]


@pytest.mark.parametrize(
    ("rate", "ticks", "expected"),
    [
        (25, range(30), [0, 2, 5, 7, 10, 12, 15, 17, 20]),
        (4, range(30), [0, 0, 1, 1, 2, 2, 2, 3, 3]),
        (20, [100, 101, 102, 103, 104, 109, 110, 116, 117, 118], [0, 2, 4, 4, 5, 6, 6, 7, 7]),
    ],
)
def test_frames_are_chosen_by_time_at_any_rate(tmp_path, rate, ticks, expected):
    path = save_video_file(
        tmp_path / "a.mkv", frames=create_numbered_frames(len(ticks)), ticks=ticks, rate=rate
    )
    assert read_frame_numbers(read_clip(path, scan_video(path).borders[0], math.inf, SHAPE)) == expected


def test_read_clip_decodes_only_from_the_preceding_keyframe(tmp_path, monkeypatch):
    path = encode_video(tmp_path / "a.mp4", "libx264", {"g": "10"}, create_numbered_frames(250))
    decode_frames, decoded = decoding.decode_frames, []
    monkeypatch.setattr(
        decoding,
        "decode_frames",
        lambda *args: (decoded.append(frame) or frame for frame in decode_frames(*args)),
    )
    assert read_frame_numbers(read_clip(path, 11.25, math.inf, SHAPE)) == list(range(225, 242, 2))
    assert 0 < len(decoded) <= 10 + 18


@pytest.mark.parametrize("stored", ["wide", "tall", "turned", "anamorphic"])
def test_center_crop_is_upright_and_undistorted(tmp_path, stored):
    height, width = (192, 96) if stored == "tall" else (96, 288)
    frames = np.zeros((2, height, width, 3), np.uint8)
    frames[:, height // 2 - 24 : height // 2, width // 2 - 24 : width // 2] = 255
    path = tmp_path / "a.mp4"
    if stored == "anamorphic":
        encode_video(path, "libx264", {}, np.ascontiguousarray(frames[:, :, ::2]), pixel_aspect=2)
    elif stored == "turned":
        save_video_file(path, frames=np.rot90(frames, -1, (1, 2)), rotation=90)
    else:
        save_video_file(path, frames=frames)
    [frame] = read_clip(path, 0, math.inf, ClipShape(frames=1, height=32, width=48, fps=10))
    side = 12 if stored == "tall" else 8
    expected = np.zeros((32, 48), bool)
    expected[16 - side : 16, 24 - side : 24] = True
    assert ((frame[..., 0] > 127) == expected).all()


def test_clip_colors_match_the_scorers_decoder(tmp_path):
    path = save_video_file(tmp_path / "a.mp4", matrix=("ITU709", 1), full_range=True)
    expected = np.array([frame.pixels for frame in open_video(path)][:9])
    assert (read_clip(path, 0, math.inf, ClipShape(frames=9, height=96, width=128, fps=20)) == expected).all()


@pytest.mark.parametrize("name", FILES)
def test_scan_reports_a_truncated_file(tmp_path, name):
    path = save_video_file(tmp_path / name, *FILES[name])
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    assert scan_video(path).fault


@pytest.mark.parametrize("repeats", [1, 3])
def test_jump_within_a_scene_is_a_cut_and_repeated_frames_are_not(tmp_path, repeats):
    frames = np.full((20, 48, 256, 3), 90, np.uint8)
    for index, frame in enumerate(frames):
        left = 4 * index + 100 * (index >= 12)
        frame[:36, left : left + 48] = 250
    borders = scan_video(save_video_file(tmp_path / "a.mp4", frames=frames.repeat(repeats, 0))).borders
    assert borders == pytest.approx([0, 0.6 * repeats, repeats])


def test_cuts_of_real_footage_are_found_and_no_others(clips, tmp_path):
    def find_cuts(name):
        scan = scan_file(clips / name, name, tmp_path, Event())
        return [round((border - scan.borders[0]) * scan.fps) for border in scan.borders[1:-1]]

    assert find_cuts("real_street_cuts.mp4") == [30, 76, 137, 187, 242]
    assert find_cuts("mot_TUD-Campus.mp4") == find_cuts("real_person_bicycle_car.gif") == []
