from pathlib import Path

import pytest

from dynsc.errors import DynscError
from dynsc.video.search import find_videos

NAMES = (
    *(
        "set/clip10.mp4",
        "set/Clip2.MOV",
        "set/clip1.gif",
        "set/clip1.jpg",
        "set/clip10.jpg",
        "set/._clip1.gif",
    ),
    *("set/notes.txt", "set/more/a.webm", "set/shots/1.png", "set/shots/2.png", "set/logo/one.png"),
    *("take[1].mp4", "take1.mp4", "texts/a.txt"),
)
ALL = ["set/clip1.gif", "set/Clip2.MOV", "set/clip10.mp4", "set/more/a.webm", "set/shots"]


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in map(Path, NAMES):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("set", ALL),
        ("set/**", ALL),
        ("set/shots", ["set/shots"]),
        ("set/[cC]lip*", ALL[:3]),
        ("**/*.webm", ["set/more/a.webm"]),
        ("take[1].mp4", ["take[1].mp4"]),
        ("take[0-9].mp4", ["take1.mp4"]),
        ("gone.mp4", ["gone.mp4"]),
    ],
)
def test_find_videos_expands_paths_directories_and_globs(pattern, found):
    assert find_videos(pattern) == found


def test_link_back_to_the_directory_is_not_followed(tmp_path):
    Path("set/more/again").symlink_to(tmp_path / "set")
    assert find_videos("set") == ALL


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("texts", "no videos in texts"),
        ("*.mkv", r"no videos match \*.mkv$"),
        ("set/shots/*", "name their directory"),
    ],
)
def test_find_videos_raises_without_a_match(pattern, cause):
    with pytest.raises(DynscError, match=cause):
        find_videos(pattern)
