import numpy as np
import pytest

from dynsc.api.evaluation.resampling import ResampledVideo, VideoInfo, select_common_format

SIZE = (832, 480)


@pytest.mark.parametrize(
    ("models", "seconds", "expected"),
    [
        ([[(81, 16)], [(81, 16)]], 5, (81, 16)),
        ([[(81, 16)], [(80, 16)]], 5, (80, 16)),
        ([[(81, 16)], [(49, 16)]], 5, (81, 16)),
        ([[(961, 16)], [(121, 8)]], 5, (41, 8)),
        ([[(121, 24)], [(121, 24)]], None, (121, 24)),
        ([[(121, 24)], [(151, 30)]], None, (81, 16)),
        ([[(81, 16), (81, 16), (9, 16)], [(161, 16)]], None, (81, 16)),
    ],
)
def test_common_format_needs_no_upsampling_and_ignores_short_outliers(models, seconds, expected):
    common = select_common_format([[VideoInfo(*each, SIZE) for each in videos] for videos in models], seconds)
    assert (common.frame_count, common.fps) == expected


def test_no_format_exists_if_all_videos_are_too_short():
    assert select_common_format([[VideoInfo(81, 16, SIZE)]], 15) is None


def test_resampling_takes_the_nearest_frames_and_keeps_the_aspect_ratio(tmp_path):
    np.save(
        tmp_path / "video.npy",
        np.arange(25, dtype=np.uint8)[:, None, None, None] * np.ones((32, 128, 3), np.uint8),
    )
    source = ResampledVideo(tmp_path / "video.npy", "hash", 12)
    info, smallest = VideoInfo.from_frames(source), VideoInfo(6, 5, (32, 32))
    common = select_common_format([[info], [smallest]], 1)
    frames = list(ResampledVideo(source.path, "hash", 12, common.get_target(info)))
    assert [frame.pixels[0, 0, 0] for frame in frames] == [0, 2, 5, 7, 10, 12]
    assert (frames[-1].seconds, frames[-1].pixels.shape) == (1, (16, 64, 3))
    assert common.get_target(smallest) is None
