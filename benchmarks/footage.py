"""The cost of footage, in CPU time on one thread: python -m benchmarks.footage LONG_VIDEO"""

import sys
import tempfile
import time
import tracemalloc
from collections import deque
from itertools import takewhile
from pathlib import Path

from dynsc.config.model import ClipShape
from dynsc.config.sft import FootageConfig
from dynsc.video.sources import open_video
from dynsc_trainer.data.clips import ClipSplit, cut_clips
from dynsc_trainer.data.identity import FileIdentity
from dynsc_trainer.data.listing import VideoEntry
from dynsc_trainer.data.scanning import ScanResults, VideoScan, scan_files

SHAPE = ClipShape(frames=81, height=480, width=832, fps=16)
HOURS = 100


def run_timed(label, function):
    start_time = time.process_time()
    result = function()
    print(f"{label}: {time.process_time() - start_time:.3f} s")
    return result


def measure_video(path: Path) -> None:
    with tempfile.TemporaryDirectory() as directory:
        for label in ("scan", "scan, the second time"):
            scans = run_timed(
                label, lambda: scan_files([path], FootageConfig(), Path(directory), lambda _: None)
            )
    borders = scans.files[path][1].borders
    clips = cut_clips([VideoEntry(path, "")], scans, SHAPE)
    print(f"{borders[-1] - borders[0]:.0f} s of video, {len(borders) - 2} cuts, {len(clips)} clips")
    run_timed("the first clip", lambda: clips[0].read_frames(SHAPE))
    run_timed("the last clip", lambda: clips[-1].read_frames(SHAPE))
    frames = takewhile(lambda frame: frame.seconds < clips[-1].start + 5, open_video(path))
    run_timed("decoding as far without a seek", lambda: deque(frames, maxlen=0))


def measure_large_index() -> None:
    """Measure the clip index of hour-long files that are already scanned."""
    entries = [VideoEntry(Path(f"{hour}.mp4"), "a road") for hour in range(HOURS)]
    scans = ScanResults(
        {each.path: (FileIdentity(each.path.stem, "", ""), VideoScan(borders=[0, 3600])) for each in entries},
        {},
    )
    run_timed(
        f"cutting {HOURS} hours into clips",
        lambda: ClipSplit.from_entries(entries, scans, [SHAPE], 0.05).fingerprint,
    )
    tracemalloc.start()
    dataset = ClipSplit.from_entries(entries, scans, [SHAPE], 0.05)
    clips = len(dataset.training[SHAPE]) + len(dataset.validation)
    print(f"the index of {clips:,} clips: {tracemalloc.get_traced_memory()[0] / 1e6:.0f} MB")


if __name__ == "__main__":
    measure_video(Path(sys.argv[1]))
    measure_large_index()
