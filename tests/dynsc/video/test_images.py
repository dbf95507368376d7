import numpy as np
import pytest
from PIL import ExifTags, Image

from dynsc import RewardClient
from dynsc.errors import VideoError
from dynsc.video.arrays import VideoArgumentError
from dynsc.video.clip import VideoLimits
from dynsc.video.images import ImageSequence
from dynsc.video.search import find_videos
from dynsc.video.sources import open_video
from tests.support.drawing import create_vanishing_shapes, render_video

CLIP = render_video(create_vanishing_shapes, size=(97, 95))


@pytest.fixture
def directory(tmp_path):
    for index, pixels in enumerate(CLIP.frames):
        Image.fromarray(pixels).save(tmp_path / (f"Frame{index}.PNG" if index % 3 else f"frame{index}.bmp"))
    for stray in ("notes.txt", "Thumbs.db", "._frame1.png"):
        (tmp_path / stray).write_text("not an image")
    (tmp_path / "old.png").mkdir()
    return tmp_path


def test_frames_are_in_natural_order_without_other_files(directory):
    times, pixels = zip(*open_video(directory, 16), strict=True)
    assert np.array_equal(pixels, CLIP.frames)
    assert times == pytest.approx(np.arange(81) / 16)


def test_directory_scores_as_its_array_does_here_and_on_a_server(directory, shapes, server):
    expected = shapes.score(CLIP).model_copy(update={"video": str(directory)})
    assert shapes.score(directory, 16) == expected
    with RewardClient(server) as client:
        assert client.score([directory], 16) == [expected]


@pytest.mark.parametrize(
    ("degrade", "fps", "cause"),
    [
        (
            lambda path: Image.new("RGB", (64, 48)).save(path),
            16,
            "frame0.bmp is 97x95 and Frame40.PNG is 64x48",
        ),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), 16, "Frame40.PNG can't be read"),
        (lambda path: path.write_text("text"), 16, "Frame40.PNG can't be read"),
    ],
)
def test_bad_directory_fails_with_its_cause(directory, shapes, server, degrade, fps, cause):
    degrade(directory / "Frame40.PNG")
    with RewardClient(server) as client:
        for score in (shapes.score(directory, fps), *client.score([directory], fps)):
            assert score.status == "failed" and cause in score.error


def test_empty_directory_and_a_single_image_are_not_videos(directory, shapes):
    assert "has no frames" in shapes.score(directory / "old.png", 16).error
    assert "name their directory" in shapes.score(directory / "Frame1.PNG", 16).error


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA", "P", "I;16"])
def test_every_kind_of_pixel_becomes_rgb(tmp_path, mode):
    gray = CLIP.frames[0].max(-1)
    image = Image.fromarray(gray * np.uint16(257)) if mode == "I;16" else Image.fromarray(gray).convert(mode)
    image.save(tmp_path / "0.png")
    [frame] = open_video(tmp_path, 16)
    assert np.array_equal(frame.pixels, np.dstack([gray] * 3))


def test_photos_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(CLIP.frames[0])).save(tmp_path / "0.JPEG", exif=exif, quality=95)
    [frame] = open_video(tmp_path, 16)
    assert np.abs(frame.pixels - CLIP.frames[0].astype(int)).mean() < 3


@pytest.mark.parametrize(("fps", "cause"), [(None, "--fps"), (0, "positive")])
def test_directory_without_valid_fps_raises(directory, shapes, server, fps, cause):
    with pytest.raises(VideoArgumentError, match=cause):
        shapes.score(directory, fps)
    with RewardClient(server) as client, pytest.raises(VideoArgumentError, match=cause):
        client.score([directory], fps)


def save_animation(path, frame_count=12):
    first, *rest = map(Image.fromarray, CLIP.frames[:frame_count])
    first.save(path, save_all=True, append_images=rest, duration=50, lossless=True)
    return path


@pytest.mark.parametrize("name", ["a.webp", "a.PNG", "a.apng"])
def test_animated_image_is_a_video_with_its_own_timestamps(tmp_path, name):
    video = open_video(save_animation(tmp_path / name), fps=8)
    video.check_size()
    times, pixels = zip(*video, strict=True)
    assert np.array_equal(pixels, CLIP.frames[:12])
    assert times == pytest.approx(np.arange(12) / 20)


@pytest.mark.parametrize("name", ["a.webp", "a.png"])
def test_animations_are_found_as_videos_and_refused_when_truncated(tmp_path, name):
    paths = [save_animation(tmp_path / f"{index}{name}") for index in range(2)]
    content = paths[0].read_bytes()
    for end in (len(content) // 2, content.rindex(b"ANMF" if "webp" in name else b"fcTL") - 4, -1):
        paths[0].write_bytes(content[:end])
        assert find_videos(str(tmp_path)) == list(map(str, paths))
        with pytest.raises(VideoError, match="truncated"):
            list(open_video(paths[0]))


@pytest.mark.parametrize("name", ["a.webp", "a.png", "a.tiff"])
def test_multi_frame_image_is_never_read_as_one_frame(tmp_path, name):
    with pytest.raises(VideoError, match="several frames"):
        list(ImageSequence([save_animation(tmp_path / name, 3)], 16, VideoLimits()))


def test_unsupported_video_in_a_directory_is_named(tmp_path, caplog):
    (tmp_path / "old.flv").write_bytes(b"FLV")
    path = save_animation(tmp_path / "a.webp")
    assert find_videos(str(tmp_path)) == [str(path)]
    assert "old.flv" in caplog.text
