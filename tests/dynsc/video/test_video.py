import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynsc import Video
from dynsc.errors import VideoError, VideoTooLargeError
from dynsc.video.clip import Frame, VideoLimits, limit_frame_rate
from dynsc.video.encode import write_preview, write_video
from dynsc.video.sources import open_video
from tests.dynsc.video.files import CLIP, FILES, save_video_file


def assert_matches_clip(path, tolerance=3):
    frames = list(open_video(path))
    assert [frame.seconds for frame in frames] == pytest.approx(np.arange(101) / 20, abs=1e-3)
    assert np.abs(np.stack([frame.pixels for frame in frames]) - CLIP.frames.astype(int)).mean() < tolerance


@pytest.mark.parametrize("name", FILES)
@pytest.mark.slow
def test_every_container_gives_the_same_frames(tmp_path, name):
    assert_matches_clip(
        save_video_file(tmp_path / name, *FILES[name]), tolerance=30 if name == "a.gif" else 3
    )


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_longer_sound_track_is_not_truncation(tmp_path, name):
    assert_matches_clip(save_video_file(tmp_path / name, *FILES[name], audio_seconds=8))


@pytest.mark.parametrize("kept", [0.01, 0.5, 0.8])
@pytest.mark.parametrize("name", FILES)
@pytest.mark.slow
def test_truncated_file_is_refused(tmp_path, name, kept):
    path = save_video_file(tmp_path / name, *FILES[name])
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(VideoError, match=r"truncated|damaged"):
        list(open_video(path))


def test_playlist_is_not_followed(tmp_path):
    save_video_file(tmp_path / "private.mp4", *FILES["a.mp4"])
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile private.mp4\n")
    with pytest.raises(VideoError, match="not an mp4"):
        list(open_video(tmp_path / "list.mp4"))


@pytest.mark.parametrize("fps", [4, 16, 30000 / 1001])
def test_lossless_files_are_exact(tmp_path, fps):
    frames = np.random.default_rng(0).integers(0, 256, (5, 33, 47, 3), np.uint8)
    path = tmp_path / "http: 100%d [a].mp4"
    write_video(path, frames, fps, lossless=True)
    decoded = list(open_video(path))
    assert np.array_equal([frame.pixels for frame in decoded], frames)
    assert [frame.seconds for frame in decoded] == pytest.approx(np.arange(5) / fps, abs=1e-9)


def test_preview_keeps_uneven_and_repeated_times(tmp_path):
    times = [0, 0.04, 0.04, 2.5, 2.51]
    write_preview(tmp_path / "a.mp4", map(Frame, times, CLIP.frames))
    assert [frame.seconds for frame in open_video(tmp_path / "a.mp4")] == pytest.approx(times, abs=1e-4)


def test_preview_uses_the_given_crf_and_speed(tmp_path):
    write_preview(tmp_path / "a.mp4", Video(CLIP.frames[:2], 20), crf=35, speed="ultrafast")
    encoder_settings = (tmp_path / "a.mp4").read_bytes()
    assert b"crf=35.0" in encoder_settings and b"cabac=0" in encoder_settings


def test_limits_hold_when_the_header_gives_no_count(tmp_path):
    with pytest.raises(VideoTooLargeError, match="50 frames"):
        list(open_video(save_video_file(tmp_path / "a.mkv", *FILES["a.mkv"]), limits=VideoLimits(frames=50)))


@given(st.floats(1, 120), st.integers(1, 200))
def test_limit_frame_rate_subsamples_only_faster_videos(fps, count):
    video = Video(np.zeros((count, 16, 16, 3), np.uint8), fps)
    times = np.array([frame.seconds for frame in limit_frame_rate(video, 16)])
    if fps <= 16:
        assert len(times) == count
    else:
        assert np.abs(times - np.arange(len(times)) / 16).max() <= 0.52 / 16
        assert times[-1] >= (count - 1) / fps - 1 / 16


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_metadata_that_is_not_utf8_is_ignored(tmp_path, name):
    path = save_video_file(tmp_path / name, *FILES[name], CLIP.frames[:5], title="cafe noir")
    assert b"cafe noir" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"cafe noir", b"caf\xe9 \xff\xfeir"))
    assert len(list(open_video(path))) == 5
