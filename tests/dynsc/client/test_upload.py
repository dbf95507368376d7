import numpy as np
import pytest

from dynsc.client.upload import NPY_HEADER_BYTES, check_upload_size, open_upload
from dynsc.errors import VideoTooLargeError
from dynsc.video.clip import Video
from dynsc_reward_server.settings import ServerSettings


def test_server_accepts_30_seconds_of_720p():
    check_upload_size(30 * 24 + 1, 720, 1280)
    assert ServerSettings().body_bytes > (30 * 24 + 1) * 720 * 1280 * 3 + NPY_HEADER_BYTES


def test_largest_accepted_clip_fits_in_a_request_body():
    with open_upload(Video(np.zeros((2, 720, 1280, 3), np.uint8), 16)) as (size, _):
        frame_bytes = (size - NPY_HEADER_BYTES) / 2
    assert frame_bytes == 720 * 1280 * 3
    max_frames = int((ServerSettings().body_bytes - NPY_HEADER_BYTES) // frame_bytes)
    check_upload_size(max_frames, 720, 1280)
    with pytest.raises(VideoTooLargeError, match=f"admits {max_frames} frames"):
        check_upload_size(max_frames + 1, 720, 1280)
