from pathlib import Path

import numpy as np

from dynsc.video.sources import open_video


def read_frames(directory):
    """(N, T, H, W, 3), of the videos that `dynsc generate` left there."""
    paths = sorted(Path(directory, "videos").iterdir())
    return np.array([[frame.pixels for frame in open_video(path)] for path in paths])
