"""The cut detection rate on splices of real videos: python -m benchmarks.footage_cuts DIR"""

import sys
from pathlib import Path

import numpy as np
from av.video.reformatter import VideoReformatter

from dynsc.perception.detection.observations import CUT_JUMP_FRACTION
from dynsc.perception.trajectory import REFERENCE_FPS
from dynsc.video.clip import Frame, limit_frame_rate
from dynsc.video.cuts import CutDetector
from dynsc.video.decode import decode_frames, open_container
from dynsc.video.search import list_videos
from dynsc_trainer.data.scanning import SCAN_JUMP_FRACTION, create_thumbnail

SPLICE_INDEX, TRIALS = 6, 200
SUBJECT = np.s_[:, 4:20, 10:22]
"""A quarter of a thumbnail."""


def read_thumbnails(path: Path) -> list[Frame]:
    reformatter = VideoReformatter()
    with open_container(path) as (container, stream):
        decoded = decode_frames(container.demux(stream), stream)
        return [Frame(each.seconds, create_thumbnail(each.frame, reformatter)) for each in decoded]


def detect_cuts(frames: np.ndarray, jump_fraction: float) -> list[int]:
    detector = CutDetector(jump_fraction)
    for frame in frames:
        detector.add_thumbnail(frame)
    return detector.cuts


def create_splices(videos: list[np.ndarray]) -> dict[str, list[np.ndarray]]:
    """Return spliced videos by kind. Each changes at frame `SPLICE_INDEX`."""
    random = np.random.default_rng(1)

    def sample_segment(frames: np.ndarray, length: int = SPLICE_INDEX) -> np.ndarray:
        return frames[random.integers(len(frames) - length + 1) :][:length]

    jumps, scenes, subjects, flickers = [], [], [], []
    for _ in range(TRIALS):
        video, other = (videos[index] for index in random.choice(len(videos), 2, replace=False))
        third, uncut = len(video) // 3, sample_segment(video, 2 * SPLICE_INDEX)
        jumps.append(np.concatenate([sample_segment(video[:third]), sample_segment(video[-third:])]))
        scenes.append(np.concatenate([sample_segment(video), sample_segment(other)]))
        subjects.append(uncut.copy())
        subjects[-1][SPLICE_INDEX:][SUBJECT] = sample_segment(other)[SUBJECT]
        flickers.append(np.concatenate([uncut[:SPLICE_INDEX], uncut[SPLICE_INDEX:] * 0.95]))
    middle = (abs(np.arange(32) - 15.5) < 5)[:, None]
    return {
        "a cut to another video": scenes,
        "the same, at a sixth of the brightness": [each // 6 for each in scenes],
        "the same, upright between black bars": [each * middle for each in scenes],
        "a cut from a video's first third to its last": jumps,
        "no cut: a quarter of the picture is replaced": subjects,
        "no cut: the picture dims by 5%": flickers,
    }


def main(directory: Path) -> None:
    decoded = {path.name: read_thumbnails(path) for path in list_videos(directory)}
    for consumer, jump_fraction, sample in (
        ("the footage scan", SCAN_JUMP_FRACTION, iter),
        ("the scorer", CUT_JUMP_FRACTION, lambda frames: limit_frame_rate(frames, REFERENCE_FPS)),
    ):
        videos = {name: np.array([each.pixels for each in sample(decoded[name])]) for name in decoded}
        print(f"Detected as a cut by {consumer}:")
        for label, spliced in create_splices(list(videos.values())).items():
            detected = [SPLICE_INDEX in detect_cuts(frames, jump_fraction) for frames in spliced]
            print(f"  {label}: {np.mean(detected):.1%}")
        print(
            "  in the videos as they are:",
            {name: detect_cuts(videos[name], jump_fraction) for name in videos},
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
