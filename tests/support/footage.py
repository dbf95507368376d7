"""Footage in which every frame encodes its own index."""

import os

import numpy as np

from tests.dynsc.video.files import save_video_file

BITS = 8


def create_numbered_frames(count, cuts=(), size=(64, 48), tint=0):
    """The top quarter of frame i encodes i in a Gray code. The rest changes only at `cuts`."""
    width, height = size
    frames = np.empty((count, height, width, 3), np.uint8)
    frames[:] = (40 + 120 * (np.searchsorted(cuts, range(count), "right") % 2))[:, None, None, None]
    frames[..., 2] += tint
    codes = np.arange(count) ^ (np.arange(count) >> 1)
    bits = (codes[:, None] >> (np.arange(width) * BITS // width)) & 1
    frames[:, : height // 4] = 255 * bits[:, None, :, None]
    return frames


def read_frame_numbers(frames):
    _, height, width, _ = frames.shape
    bits = frames[:, height // 8, width // BITS // 2 :: width // BITS, 1] > 127
    return (np.bitwise_xor.accumulate(bits[:, ::-1], axis=1)[:, ::-1] @ 2 ** np.arange(BITS)).tolist()


def write_footage_directory(directory, videos=4, frames=24, rate=8):
    """Videos that differ in color, each with a caption beside it."""
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(videos):
        save_video_file(
            directory / f"{index}.mp4",
            frames=create_numbered_frames(frames, size=(64, 32), tint=9 * index),
            rate=rate,
        )
        (directory / f"{index}.txt").write_text(f"a {('cat', 'dog', 'car')[index % 3]} runs\n")
    return directory


def save_raw_footage(directory):
    """Two uncompressed videos, which stay decodable when their bytes are edited."""
    directory.mkdir(parents=True)
    for index in range(2):
        frames = create_numbered_frames(48, size=(64, 32), tint=9 * index)
        save_video_file(directory / f"{index}.avi", "rawvideo", "bgr24", frames=frames, rate=8)
        (directory / f"{index}.txt").write_text("a cat runs")
    return directory


def edit_in_place(path):
    """Change one pixel of the middle frame, keeping the file's size and modification time."""
    stat, content = path.stat(), bytearray(path.read_bytes())
    content[content.index(b"00dc", len(content) // 2) + 100] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
