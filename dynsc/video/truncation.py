"""Detecting truncated files, which FFmpeg reads without an error."""

import struct
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer

from dynsc.errors import VideoError

MISSING_SECONDS = 0.25
RIFF_UNKNOWN_SIZE = 0xFFFFFFFF
"""The size of the lists of an AVI that was written to a pipe."""
MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"


def demux_complete(path: Path, container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
    """The stream's packets from the start of the opened file. Raises `VideoError` if any are missing."""
    container_format = container.format.name.partition(",")[0]
    _check_file_size(path, container_format, stream)
    end_seconds, times = 0.0, array("d")
    for packet in container.demux():
        if packet.is_corrupt:
            raise VideoError(f"truncated or damaged near {end_seconds:.1f} s")
        is_video_packet = packet.stream is stream
        if packet.pts is not None and packet.time_base:
            end_seconds = max(end_seconds, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if is_video_packet and not packet.is_discard:
                times.append(float(packet.pts * packet.time_base))
        if is_video_packet:
            yield packet
    # Only Matroska's demuxer skips damaged data. The last frame's duration is often not stored,
    # so it may be as long as any other's.
    declared_seconds, longest_frame = (
        (container.duration or 0) / av.time_base,
        np.diff(np.sort(times)).max(initial=0),
    )
    if container_format == "matroska" and end_seconds < declared_seconds - longest_frame - MISSING_SECONDS:
        raise VideoError(f"truncated: it ends at {end_seconds:.2f} s of {declared_seconds:.2f} s")


def _check_file_size(path: Path, container_format: str, stream: av.VideoStream) -> None:
    """Compare the file's size with the sizes that its headers declare."""
    size = path.stat().st_size
    with path.open("rb") as file:
        if container_format == "gif":  # it declares no size, but ends with an empty block and a semicolon
            file.seek(max(0, size - 1024))
            if not file.read().rstrip(b"\0\r\n").endswith(b"\0;"):
                raise VideoError("truncated: the GIF has no end marker")
            return
        try:
            declared_size = SIZE_READERS[container_format](file, size)
        except EOFError as error:
            raise VideoError(f"truncated: it ends inside a header, at {size:,} bytes") from error
    if container_format == "mov":  # a last box of size 0 extends to the end of the file, wherever that is
        declared_size = max(declared_size, *(entry.pos + entry.size for entry in stream.index_entries), 0)
    if declared_size > size:
        raise VideoError(f"truncated: it has {size:,} of at least {declared_size:,} bytes")


def _read_exactly(file: BinaryIO, byte_count: int) -> bytes:
    if len(content := file.read(byte_count)) < byte_count:
        raise EOFError
    return content


def _read_mp4_size(file: BinaryIO, file_size: int) -> int:
    """The end of the last top-level box, or of the fragments that a segment index lists."""
    offset = declared_size = 0
    while file.seek(offset) + 8 <= file_size:
        length, box_type = struct.unpack(">I4s", file.read(8))
        if length == 1:
            length = int.from_bytes(_read_exactly(file, 8))
        if length < 8 or (offset + length > file_size and box_type not in (b"mdat", b"moof")):
            return declared_size  # trailing bytes that hold no frames
        offset += length
        declared_size = max(declared_size, offset)
        if box_type == b"sidx":
            layout = struct.Struct(">19xQ2xH" if _read_exactly(file, 1)[0] else ">15xI2xH")
            first_offset, count = layout.unpack(_read_exactly(file, layout.size))
            references = struct.iter_unpack(">I8x", _read_exactly(file, 12 * count))
            fragment_bytes = sum(reference & 0x7FFFFFFF for [reference] in references)
            declared_size = max(declared_size, offset + first_offset + fragment_bytes)
    if offset < file_size and file.read(1) == b"\0" and file.read().strip(b"\0"):
        raise EOFError  # the start of another box's size
    return declared_size


def _read_matroska_size(file: BinaryIO, file_size: int) -> int:
    """The end of the segment or, if it was written to a pipe and has no size, of its last element."""
    offset = 0
    while file.seek(offset) < file_size:
        element_id, size_field = _read_ebml_integer(file), _read_ebml_integer(file)
        if not (element_id and size_field):
            break
        unknown_size = 2 ** (7 * len(size_field)) - 1
        length = int.from_bytes(size_field) & unknown_size
        offset = file.tell() + (0 if length == unknown_size else length)
        if element_id == MATROSKA_SEGMENT_ID and length != unknown_size:
            break
    return offset


def _read_ebml_integer(file: BinaryIO) -> bytes:
    """The first byte's leading zeros count the bytes that follow. Empty at padding."""
    first = _read_exactly(file, 1)
    return first + _read_exactly(file, 8 - first[0].bit_length()) if first[0] else b""


def _read_riff_size(file: BinaryIO, file_size: int) -> int:
    """The end of the last RIFF list or, if the file was written to a pipe, of its last chunk."""
    offset, streamed = 0, False
    while file.seek(offset) < file_size and (streamed or file.read(4) == b"RIFF"):
        file.seek(offset + 4)
        length = int.from_bytes(_read_exactly(file, 4), "little")
        streamed |= length == RIFF_UNKNOWN_SIZE
        offset += 12 if length == RIFF_UNKNOWN_SIZE else 8 + length + (length % 2 if streamed else 0)
    return offset


def _read_png_size(file: BinaryIO, file_size: int) -> int:
    """The end of the IEND chunk."""
    offset, chunk_type = 8, b""
    while chunk_type != b"IEND" and file.seek(offset) <= file_size:
        length, chunk_type = struct.unpack(">I4s", _read_exactly(file, 8))
        offset += 12 + length
    return offset


SIZE_READERS: dict[str, Callable[[BinaryIO, int], int]] = {
    "mov": _read_mp4_size,
    "matroska": _read_matroska_size,
    "avi": _read_riff_size,
    "webp_anim": _read_riff_size,
    "apng": _read_png_size,
}
