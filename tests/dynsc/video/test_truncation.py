"""A truncated file is refused even if its header declares no duration, and a complete one is not."""

import io
from types import SimpleNamespace

import av
import pytest

from dynsc.errors import VideoError
from dynsc.video.sources import open_video
from tests.dynsc.video.files import CLIP, FILES, save_video_file

FRAMES = CLIP.frames[:24, :32, :48]
FRAGMENTED = "frag_every_frame+empty_moov"
STREAMED = {
    "webm": FILES["a.webm"],
    "matroska": FILES["a.mkv"],
    "avi": FILES["a.avi"],
    "mp4": ("libx264", "yuv420p", {"movflags": FRAGMENTED + "+skip_trailer"}),
}


def encode_to_pipe(container):
    buffer = io.BytesIO()
    save_video_file(SimpleNamespace(write=buffer.write), *STREAMED[container], FRAMES, container=container)
    return buffer.getvalue()


def count_frames(path, content):
    path.write_bytes(content)
    return len(list(open_video(path)))


def list_packet_ranges(content):
    with av.open(io.BytesIO(content)) as container_file:
        return [
            (content.rindex(bytes(each), 0, each.pos + each.size + 16), each.size)
            for each in container_file.demux()
            if each.size
        ]


@pytest.mark.parametrize("container", STREAMED)
def test_streamed_file_truncated_at_any_byte_of_a_frame_is_refused(tmp_path, container):
    content = encode_to_pipe(container)
    assert count_frames(tmp_path / "video", content) == len(FRAMES)
    packet_ranges = list_packet_ranges(content)
    for start, size in (packet_ranges[12], packet_ranges[-1]):
        for end in {*range(start - 4, start + 4), start + size // 2, start + size - 1}:
            with pytest.raises(VideoError, match="truncated"):
                count_frames(tmp_path / "video", content[:end])


def test_truncated_cluster_of_unknown_size_is_refused(tmp_path):
    """Browsers record such clusters."""
    content = encode_to_pipe("webm")
    start = content.index(b"\x1f\x43\xb6\x75") + 4
    assert content[start] >> 6 == 1
    content = content[:start] + b"\x7f\xff" + content[start + 2 :]
    assert count_frames(tmp_path / "a.webm", content) == len(FRAMES)
    with pytest.raises(VideoError, match="truncated"):
        count_frames(tmp_path / "a.webm", content[:-3])


def test_missing_fragments_of_a_segment_index_are_refused(tmp_path):
    path = save_video_file(
        tmp_path / "a.mp4", options={"movflags": "dash+global_sidx", "frag_duration": "300000"}, frames=FRAMES
    )
    content = path.read_bytes()
    assert count_frames(path, content) == len(FRAMES)
    with pytest.raises(VideoError, match="truncated"):
        count_frames(path, content[: content.rindex(b"moof") - 4])


def test_missing_samples_of_an_unsized_mdat_are_refused(tmp_path):
    path = save_video_file(tmp_path / "a.mp4", *FILES["streamable.mp4"], FRAMES)
    content = bytearray(path.read_bytes())
    start = content.index(b"mdat")
    content[start - 4 : start] = bytes(4)
    assert count_frames(path, content) == len(FRAMES)
    with pytest.raises(VideoError, match="truncated"):
        count_frames(path, content[: list_packet_ranges(content)[-1][0]])


@pytest.mark.parametrize("trailer", [bytes(3), bytes(512), b"\n", b"TAG appended by a tagging tool"])
@pytest.mark.parametrize("name", ["a.mp4", "streamable.mp4", "a.mkv", "a.avi"])
def test_trailing_bytes_are_not_truncation(tmp_path, name, trailer):
    path = save_video_file(tmp_path / name, *FILES[name], FRAMES)
    assert count_frames(path, path.read_bytes() + trailer) == len(FRAMES)
