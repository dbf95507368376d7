"""The report of `dynsc score --report`, in headless Chromium."""

import pytest
from playwright.sync_api import expect

from dynsc.results import Score
from dynsc.rewards.tracking_score import ScoredVideo
from dynsc.video.encode import write_video
from dynsc.video.sources import open_video
from dynsc_console.report.page import open_report
from tests.support.browser import browser, open_checked_page, read_paused_frame  # noqa: F401
from tests.support.drawing import BLUE, GREEN, create_moving_shape, render_video

pytestmark = pytest.mark.slow
EVENT_FPS = 50
"""The tracker and the annotated video keep different frames of such a clip."""
FAILED_VIDEO_COUNT = 30
"""Enough rows for the overview to scroll."""


def create_shapes_with_events(t):
    """No shape is red, so that red pixels are event markers."""
    return [
        *([create_moving_shape(t, y=0.25, color=BLUE)] if t < 1.7 else []),
        *([create_moving_shape(t, y=0.75, color=GREEN)] if t >= 0.8 else []),
    ]


@pytest.fixture(scope="module")
def report(shapes, tmp_path_factory):
    """The page's URI, and each video's score by its name."""
    directory, scores = tmp_path_factory.mktemp("report"), {}
    clips = {
        "events": render_video(create_shapes_with_events, 2.6, EVENT_FPS),
        "frozen": render_video(lambda t: [create_moving_shape(0)], 1.5, 8),
        "sparse": render_video(lambda t: [create_moving_shape(t)], 2.5, 2),
        "blank": render_video(lambda t: [], 0),
    }
    path = directory / "report.html"
    with path.open("w", encoding="utf-8") as file, open_report(file, shapes.preset, None) as page:
        for name, clip in clips.items():
            video_path = directory / f"{name}.mp4"
            write_video(video_path, clip.frames, clip.fps, lossless=True)
            scored = shapes.score_frames(open_video(video_path), str(video_path))
            scores[name] = scored.score
            page.add_video(scored)
        for index in range(FAILED_VIDEO_COUNT):
            page.add_video(
                ScoredVideo(Score.from_error(f"junk{index}.mp4", "the file is truncated"), [], 0.0)
            )
    return path.as_uri(), scores


@pytest.fixture
def page(browser, report):  # noqa: F811
    with open_checked_page(browser, report[0]) as page:
        page.goto(report[0])
        yield page


def test_event_marker_and_heading_seek_to_a_marked_frame_and_highlight_the_subject(page, report):
    section, events = page.locator("#video-1"), report[1]["events"].events
    video = section.locator("video")
    assert [event.kind for event in events] == ["appearance", "disappearance"]
    for index, event in enumerate(events):
        marker = section.locator(f'[data-track="{event.track}"] .event').first
        heading = section.locator("h4 .wrap").nth(index)
        # The second click lands on the playhead, which the first one moves onto the marker.
        for target, position in ((marker, {"x": 3, "y": 8}), (marker, None), (heading, None)):
            if target is heading:
                section.locator(".slider").first.press("Home")
                assert read_paused_frame(video)["red"] == 0
            target.click(position=position)
            frame = read_paused_frame(video)
            assert 0 <= frame["seconds"] - event.seconds < 0.05 and frame["red"] > 1000
            expect(section.locator(".selected").first).to_have_attribute("data-track", str(event.track))
        expect(section.locator(".row[data-track]:not(.selected)").first).to_have_css("opacity", "0.4")
        expect(section.locator(".highlight")).to_be_visible()
        box, screen = section.locator(".highlight").bounding_box(), video.bounding_box()
        center_y = (box["y"] + box["height"] / 2 - screen["y"]) / screen["height"]
        assert center_y == pytest.approx(0.75 if event.kind == "appearance" else 0.25, abs=0.03)
    page.keyboard.press("Escape")
    expect(section.locator(".highlight")).to_be_hidden()
    expect(section.locator(".selected")).to_have_count(0)


def test_keyboard_reaches_timelines_markers_and_curves(page, report):
    section = page.locator("#video-1")
    video, controls = section.locator("video"), section.locator(".slider, .event, article button").all()
    assert section.locator(".tall .slider").count() == 2
    controls[0].focus()
    for control in controls[1:]:
        page.keyboard.press("Tab")
        assert control.evaluate("control => control === document.activeElement")

    section.locator(".event").first.press("Enter")
    event_seconds = read_paused_frame(video)["seconds"]
    assert event_seconds == pytest.approx(report[1]["events"].events[1].seconds, abs=0.05)
    section.locator(".tall .slider").first.press("ArrowRight")
    assert 0 < read_paused_frame(video)["seconds"] - event_seconds < 0.05


def test_overview_lists_the_worst_first_with_reasons_and_sorts_under_sticky_headings(page):
    rows = page.locator(".overview tbody tr")

    def get_scored_names():
        names = [text.rpartition("/")[2] for text in rows.locator("a").all_inner_texts()]
        return [name.removesuffix(".mp4") for name in names if not name.startswith("junk")]

    assert get_scored_names() == ["sparse", "blank", "frozen", "events"]
    expect(rows.locator("small.danger").first).to_have_text("Failed: the file is truncated")
    assert rows.locator("small.danger").all_inner_texts()[FAILED_VIDEO_COUNT:] == [
        "1 subject tracked for up to 3.0 s, but with too few frames in clear view to be measured",
        "No subject was detected",
        "Penalized for too little motion (-8)",
    ]
    expect(rows.filter(has_text="frozen.mp4").locator("td").nth(1)).to_contain_class("danger")

    page.get_by_role("button", name="Reward").click()
    assert get_scored_names() == ["events", "frozen", "sparse", "blank"]
    page.get_by_role("button", name="Motion").press("Enter")
    assert get_scored_names()[0] == "frozen"
    page.get_by_role("button", name="Video").click()
    assert get_scored_names() == ["blank", "events", "frozen", "sparse"]
    rows.last.scroll_into_view_if_needed()
    expect(rows.first).not_to_be_in_viewport()
    expect(page.get_by_role("button", name="Reward")).to_be_in_viewport()


def test_reward_is_listed_as_costs_and_penalties_that_sum_to_it(page, report):
    for number, name, largest in (
        (1, "events", "appear, disappear or mutate"),
        (2, "frozen", "too little motion"),
    ):
        components = page.locator(f"#video-{number} .component")
        values = list(map(float, components.locator(".numeric").all_inner_texts()))
        assert sum(values) == pytest.approx(report[1][name].reward, abs=0.003)
        assert len(values) == 4 + (name == "frozen")
        expect(components.first).to_contain_text(largest)
    expect(page.locator("#video-3 p.danger")).to_contain_text("too few frames in clear view")


def test_reward_server_address_opens_the_interactive_page(browser, server):  # noqa: F811
    with open_checked_page(browser, server) as page:
        page.goto(server)
        page.locator('[data-path="/v1/score"]').click()
        expect(page.locator('.response[data-code="422"] .example')).to_contain_text('"status": "failed"')
