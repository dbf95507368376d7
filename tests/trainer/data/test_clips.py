import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynsc import DynscError
from dynsc.config.model import ClipShape
from dynsc.config.sft import FootageConfig
from dynsc_trainer.data import identity, scanning
from dynsc_trainer.data.clips import ClipSplit, cut_clips
from dynsc_trainer.data.identity import FileIdentity
from dynsc_trainer.data.listing import VideoEntry, list_footage
from dynsc_trainer.data.prefetch import order_shard_first, prefetch
from dynsc_trainer.data.scanning import ScanResults, VideoScan, scan_files
from tests.dynsc.video.files import save_video_file
from tests.support.footage import (
    create_numbered_frames,
    edit_in_place,
    read_frame_numbers,
    save_raw_footage,
    write_footage_directory,
)

SHAPE = ClipShape(frames=5, height=48, width=64, fps=4)
LONG = SHAPE.model_copy(update={"frames": 9})


def scan_directory(directory, **settings):
    entries = list_footage(str(directory), "usual")
    paths = [entry.path for entry in entries]
    return entries, scan_files(paths, FootageConfig(**settings), directory.parent / "scans", lambda _: None)


def create_scans(lengths, get_source=lambda index: ""):
    entries = [VideoEntry(Path(str(index)), "", source=get_source(index)) for index in range(len(lengths))]
    files = {
        entry.path: (FileIdentity(entry.path.name, "", ""), VideoScan(borders=[0, end]))
        for entry, end in zip(entries, lengths, strict=True)
    }
    return entries, ScanResults(files, {})


def test_clips_cover_each_shot_and_cross_no_cut(tmp_path):
    (tmp_path / "data").mkdir()
    path = save_video_file(
        tmp_path / "data/a.mp4", frames=create_numbered_frames(120, cuts=[20, 35, 81]), rate=20
    )
    entries, scans = scan_directory(tmp_path / "data")
    assert [read_frame_numbers(clip.read_frames(SHAPE)) for clip in cut_clips(entries, scans, SHAPE)] == [
        [0, 5, 10, 15, 19],
        [35, 40, 45, 50, 55],
        [55, 60, 65, 70, 75],
        [81, 86, 91, 96, 101],
        [101, 106, 111, 116, 119],
    ]
    [part] = cut_clips([VideoEntry(path, "", start=2.5, end=4.5)], scans, SHAPE)
    assert read_frame_numbers(part.read_frames(SHAPE)) == [50, 55, 60, 65, 70]
    save_video_file(path, frames=create_numbered_frames(120))
    with pytest.raises(DynscError, match=r"a\.mp4 any more: it has changed"):
        part.read_frames(SHAPE)


@given(st.lists(st.floats(2, 9), min_size=4, max_size=30), st.floats(0.01, 0.99))
def test_split_is_disjoint_by_source_and_nonempty(lengths, validation_fraction):
    dataset = ClipSplit.from_entries(
        *create_scans(lengths, lambda index: f"s{index // 2}"), [SHAPE, LONG], validation_fraction
    )
    held_out = {int(clip.path.name) // 2 for clip in dataset.validation}
    for clips in dataset.training.values():
        assert held_out and clips and not held_out & {int(clip.path.name) // 2 for clip in clips}


def test_validation_set_is_stable_across_lengths_and_dataset_sizes():
    def get_validation_paths(videos, shape):
        return {
            clip.path
            for clip in ClipSplit.from_entries(*create_scans([2] * videos), [shape], 0.05).validation
        }

    assert 75 < len(get_validation_paths(2000, SHAPE)) < 125
    assert (
        get_validation_paths(1000, SHAPE)
        == get_validation_paths(1000, LONG)
        < get_validation_paths(2000, LONG)
    )


@pytest.mark.parametrize(
    ("lengths", "message"),
    [([0.5, 0.7], r"no video has 1 s without a cut; the longest shot is 0\.70 s"), ([5, 0.5], "of its own")],
)
def test_too_little_footage_is_refused(lengths, message):
    with pytest.raises(DynscError, match=message):
        ClipSplit.from_entries(*create_scans(lengths), [SHAPE], 0.05)


def test_unreadable_files_are_listed_and_too_many_stop_the_run(tmp_path):
    directory = write_footage_directory(tmp_path / "data")
    save_video_file(directory / "short.mp4", frames=create_numbered_frames(3))
    (directory / "empty.mp4").touch()
    (directory / "text.mov").write_text("not a video")
    (directory / "gone.mp4").symlink_to("nowhere")
    report = ClipSplit.from_entries(
        *scan_directory(directory, max_unreadable=3 / 8), [SHAPE], 0.05
    ).create_report("usual")
    errors = {Path(path).name: error[:12] for path, error in report["unreadable"].items()}
    assert errors == {"empty.mp4": "the file is ", "gone.mp4": "no such file", "text.mov": "truncated, d"}
    assert report["too_short"] == [str(directory / "short.mp4")]
    assert report["training_clips"]["1"] + report["validation_clips"] == 12
    with pytest.raises(DynscError, match=r"at least 3 of 8 videos can't be read.*empty\.mp4 \(the file is"):
        scan_directory(directory, max_unreadable=0.3)


def test_moved_files_are_the_same_data_and_are_not_scanned_again(tmp_path, monkeypatch):
    def compute_fingerprint(directory):
        return ClipSplit.from_entries(*scan_directory(directory), [SHAPE], 0.05).fingerprint

    before = compute_fingerprint(write_footage_directory(tmp_path / "data"))
    monkeypatch.setattr(scanning, "_detect_shots", None)
    moved = shutil.copytree(tmp_path / "data", tmp_path / "moved")
    for suffix in (".mp4", ".txt"):
        (moved / f"0{suffix}").rename(moved / f"z{suffix}")
    assert compute_fingerprint(moved) == before
    (moved / "1.txt").write_text("another caption")
    assert compute_fingerprint(moved) != before


def test_same_size_edit_invalidates_clips_scans_and_the_content_fingerprint(tmp_path):
    directory = save_raw_footage(tmp_path / "data")
    before = ClipSplit.from_entries(*scan_directory(directory), [SHAPE], 0.05)
    clip = before.training[SHAPE][0]
    edit_in_place(clip.path)
    with pytest.raises(DynscError, match="it has changed"):
        clip.read_frames(SHAPE)
    after = ClipSplit.from_entries(*scan_directory(directory), [SHAPE], 0.05)
    assert after.fingerprint == before.fingerprint, "the edit must miss the sampled ranges"
    assert after.content_fingerprint != before.content_fingerprint
    assert len(list((tmp_path / "scans").glob("*.json"))) == 3


def test_touched_file_is_unchanged_and_untouched_files_are_not_hashed_again(tmp_path, monkeypatch):
    directory = write_footage_directory(tmp_path / "data", videos=2)
    before = ClipSplit.from_entries(*scan_directory(directory), [SHAPE], 0.05)
    clip = before.validation[0]
    expected = clip.read_frames(SHAPE)
    os.utime(clip.path, (0, 0))
    assert (clip.read_frames(SHAPE) == expected).all()
    scan_directory(directory)
    monkeypatch.setattr(identity, "_compute_digest", None)
    assert (
        ClipSplit.from_entries(*scan_directory(directory), [SHAPE], 0.05).content_fingerprint
        == before.content_fingerprint
    )


def test_prefetch_preserves_order_and_respects_depth():
    consumed = []
    results = prefetch(lambda item: -item, (consumed.append(item) or item for item in range(50)), 2, depth=3)
    assert next(results) == 0 and len(consumed) == 4
    assert list(results) == [-item for item in range(1, 50)]
    assert order_shard_first(range(7), rank=1, world_size=3) == [1, 4, 6, 5, 3, 2, 0]
