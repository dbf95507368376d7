import numpy as np
import pytest

from dynsc.perception.backends.protocol import Detection
from dynsc.perception.detection.keyframes import detect_batches
from dynsc.perception.detection.occlusion import estimate_occlusion, filter_detections
from dynsc.perception.presets import PRESETS
from dynsc.video.clip import Frame


def create_person(left, top, width, height, confidence=0.99):
    return Detection(np.array([left, top, left + width, top + height], float), "person", confidence)


def test_small_boxes_and_low_confidence_parts_are_filtered():
    large, behind, separate = (
        create_person(0, 0, 100, 300),
        create_person(10, 10, 40, 120),
        create_person(300, 0, 50, 150, 0.6),
    )
    part, small = create_person(20, 150, 60, 60, 0.8), create_person(500, 0, 10, 20)
    kept = filter_detections([part, separate, small, large, behind], PRESETS["detr"], 640 * 360)
    assert set(kept) == {large, behind, separate}


def test_box_with_lower_bottom_edge_is_the_occluder():
    back, front = estimate_occlusion([create_person(0, 0, 100, 200), create_person(60, 0, 100, 220)])
    assert (back.occluded_fraction, back.is_touching, front.occluded_fraction) == (
        pytest.approx(0.4),
        True,
        0,
    )


def test_interpolation_follows_subjects_that_cross_between_keyframes():
    def get_true_detections(index):
        return [create_person(100 + 6 * index, 0, 60, 200), create_person(250 - 6 * index, 0, 60, 200)]

    def detect(pixels):
        return [get_true_detections(int(frame[0, 0, 0])) for frame in pixels]

    frames = (Frame(index / 16, np.full((16, 16, 3), index, np.uint8)) for index in range(26))
    found = [row for batch in detect_batches(frames, detect, PRESETS["detr"]) for _, row in batch]
    for index, row in enumerate(found):
        assert sorted(each.box[0] for each in row) == pytest.approx(
            sorted(e.box[0] for e in get_true_detections(index))
        )
