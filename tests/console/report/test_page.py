"""The report of `dynsc score --report`."""

import base64
import io
import tracemalloc
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageColor

from dynsc.metrics.consistency import compute_identity_drift
from dynsc.video.clip import Frame
from dynsc.video.encode import write_video
from dynsc.video.sources import open_video
from dynsc_console.formatting.text import describe_problem
from dynsc_console.report.overlay import LABEL_HEIGHT, draw_tracks, get_track_color
from dynsc_console.report.page import open_report
from dynsc_console.report.reward_breakdown import list_reward_components
from dynsc_console.report.section import build_section
from tests.support.drawing import BLUE, GREEN, RED, create_moving_shape, create_steady_shapes, render_video

BACKGROUND = (20, 22, 30)
HOSTILE_FILE_NAME = '<img src=x> & "{{ 1 }}".mp4'


def create_shapes_with_events(t):
    """Green appears at 1.5 s, blue turns into a triangle at 2 s, and red vanishes at 3 s."""
    return [
        create_moving_shape(t, y=0.2, color=BLUE, corners=3 if t >= 2 else 64),
        *([create_moving_shape(t)] if t < 3 else []),
        *([create_moving_shape(t, y=0.8, color=GREEN, corners=4)] if t >= 1.5 else []),
    ]


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def find_all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def decode_data_uri(uri):
    return io.BytesIO(base64.b64decode(uri.partition(",")[2]))


def build_report(dynsc, clip):
    write_video(Path(HOSTILE_FILE_NAME), clip.frames, clip.fps, lossless=True)
    result = dynsc("score", HOSTILE_FILE_NAME, "--preset", "shapes", "--report", "r.html")
    assert (result.code, result.err) == (0, "")
    return ParsedPage(Path("r.html").read_text())


def test_page_is_self_contained_and_lists_every_video(dynsc, shapes):
    write_video(Path(HOSTILE_FILE_NAME), render_video(create_shapes_with_events).frames, 16, lossless=True)
    write_video(Path("blank.mp4"), render_video(lambda t: [], 0).frames, 16, lossless=True)
    Path("junk.mp4").write_text("junk")
    assert dynsc("score", ".", "--preset", "shapes", "--report", "r.html").code == 1
    page = ParsedPage(Path("r.html").read_text())
    links = [tag[name] for _, tag in page.tags for name in ("src", "href", "poster") if name in tag]
    assert all(link.startswith(("data:", "#")) for link in links) and "url(" not in page.text
    assert (len(page.find_all("video")), len(page.find_all("img"))) == (2, 6)
    score = shapes.score(HOSTILE_FILE_NAME)
    values = [f"{value:.4f}" for value in (*dict(score.metrics).values(), score.guards.motion)]
    for text in (HOSTILE_FILE_NAME, "Failed: truncated, damaged", "No subject was detected", *values):
        assert text in page.text


def test_player_is_h264_with_the_clips_times_and_its_tracks(dynsc):
    [video] = build_report(dynsc, render_video(create_steady_shapes, size=(161, 97), fps=25)).find_all(
        "video"
    )
    with av.open(decode_data_uri(video["src"])) as container:
        codec = container.streams.video[0].cctx
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
        frames = list(container.decode())
    assert [frame.time for frame in frames] == pytest.approx(np.arange(126) / 25, abs=1e-4)
    for frame in frames[::25]:
        pixels = frame.to_ndarray(format="rgb24").astype(int)
        row, center = pixels[len(pixels) // 2], create_moving_shape(frame.time).x * frame.width
        outline = np.flatnonzero(np.abs(row - ImageColor.getrgb(get_track_color(1))).max(-1) < 70)
        assert (outline.min() + outline.max()) / 2 == pytest.approx(center, abs=5)
        assert row[round(center)] == pytest.approx(RED, abs=6)


@pytest.mark.parametrize("fps", [8, 16, 60])
@pytest.mark.slow
def test_crops_show_each_event(dynsc, fps):
    images = build_report(dynsc, render_video(create_shapes_with_events, fps=fps)).find_all("img")
    crops = [np.asarray(Image.open(decode_data_uri(image["src"])), int) for image in images]
    centers = np.array([crop[len(crop) // 2, len(crop) // 2] for crop in crops])
    assert centers == pytest.approx(np.array([BACKGROUND, GREEN, BLUE, BLUE, RED, BACKGROUND]), abs=10)
    circle, triangle = ((np.abs(crop - BLUE).max(-1) < 25).mean() for crop in crops[2:4])
    assert triangle < 0.8 * circle


def test_curves_are_the_ones_that_the_metrics_measure(dynsc, shapes):
    clip = render_video(create_shapes_with_events)
    scored = shapes.score_frames(clip, "clip")
    curves = [compute_identity_drift(each, scored.last_seconds) for each in scored.trajectories]
    assert np.mean([curve.distances.mean() for curve in curves]) == pytest.approx(scored.score.metrics.mrd)
    assert np.mean([curve.distances.max() for curve in curves]) == pytest.approx(scored.score.metrics.wfd)
    lines = build_report(dynsc, clip).find_all("polyline")
    x, y = np.array([point.split(",") for point in lines[0]["points"].split()], float).T
    assert len(lines) == 3 and y[x < 38].min() > 95 and y[x > 42].max() < 5


def test_label_stays_text_and_an_unreadable_video_is_listed(shapes, tmp_path):
    path, html = tmp_path / "a.mp4", io.StringIO()
    write_video(path, render_video(create_shapes_with_events).frames, 16, lossless=True)
    scored = shapes.score_frames(open_video(path), str(path))
    renamed = [replace(each, label='"><u>猫\n') for each in scored.trajectories]
    with open_report(html, shapes.preset, None) as report:
        report.add_video(replace(scored, trajectories=renamed))
        path.unlink()
        report.add_video(scored)
    page = ParsedPage(html.getvalue())
    assert not page.find_all("u") and r'"><u>猫\n 1' in page.text
    assert "could not be read again" in page.text


def test_labels_at_the_top_edge_cover_neither_the_subject_nor_each_other(shapes):
    [trajectory] = shapes.score_frames(render_video(create_steady_shapes, 1), "clip").trajectories
    overlapping = [
        replace(trajectory, id=track_id, boxes=np.tile([0.4, 0, 0.6, 0.1], (len(trajectory.times), 1)))
        for track_id in (1, 2)
    ]
    pixels = np.asarray(draw_tracks(Frame(0, np.zeros((640, 640, 3), np.uint8)), overlapping, []))
    assert not pixels[4:60, 260:380].any()
    for track_id in (1, 2):
        assert (pixels[64:, 257] == ImageColor.getrgb(get_track_color(track_id))).all(
            -1
        ).sum() >= LABEL_HEIGHT - 1


def test_briefly_tracked_subject_is_reported_as_too_short(shapes):
    score = shapes.score(render_video(create_steady_shapes, 0.75))
    assert describe_problem(score) == "1 subject tracked for up to 0.8 s, but measuring one takes 1 s"


def test_reward_components_include_clipping_and_other_terms(shapes):
    clip, scales = render_video(create_steady_shapes, 1.5), shapes.preset.reward.scales
    weighted = shapes.score(clip, terms="dynsc,motion=0.5")
    clipped = weighted.model_copy(update={"reward": -10.0, "terms": {"stillness": -8.0, "blur": -8.0}})
    for score, expected in ((weighted, "other reward terms and weights"), (clipped, "clipping at -10")):
        components = list_reward_components(score, scales)
        assert components[-1].description == expected
        assert sum(component.value for component in components) == pytest.approx(score.reward)


def test_frames_are_streamed(shapes, tmp_path):
    scored = shapes.score_frames(render_video(create_steady_shapes, 1), "clip")
    frames = (Frame(index / 16, np.zeros((360, 640, 3), np.uint8)) for index in range(60))
    tracemalloc.start()
    build_section(scored, frames, tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 15 * 360 * 640 * 3


def test_server_cannot_give_a_report(dynsc, server):
    result = dynsc("score", "a.mp4", "--report", "r.html", "--server", server)
    assert result.code == 1 and "drop --server" in result.err and not Path("r.html").exists()
