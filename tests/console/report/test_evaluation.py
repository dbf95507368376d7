"""The report of `dynsc evaluate`, in a real browser."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

import dynsc
from dynsc_console.report.evaluation.page import write_evaluation_report
from tests.support.browser import browser, open_checked_page, wait_for_expression  # noqa: F401
from tests.support.evaluation import MUTATION_SECONDS, write_shape_video

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>"
SCRIPT_END = "</script><b>"
READ_TIMES = """group => {
    const videos = [...group.querySelectorAll("video")];
    const times = videos.map(video => video.currentTime);
    return videos.every(video => video.readyState >= 2 && !video.seeking) && times[0] > %s && times;
}"""


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """13 prompts, on two pages. The first model's subject mutates in one, and the second lacks one."""
    directory = tmp_path_factory.mktemp("evaluation")
    write_shape_video(directory / "steady.mp4", 0)
    for model in ("a", "b"):
        for name in (*(f"cars/{index}" for index in range(11)), f"dogs/{MARKUP}", "dogs/last"):
            (directory / model / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(directory / "steady.mp4", directory / model / f"{name}.mp4")
    write_shape_video(directory / f"a/dogs/{MARKUP}.mp4", 0, mutates=True)
    (directory / "b/dogs/last.mp4").unlink()
    models = {"first": directory / "a", SCRIPT_END: directory / "b"}
    return dynsc.evaluate_models(
        models, directory / "output", preset="shapes", measures="none", seconds=[2.5, 9]
    )


@contextmanager
def open_report(browser, path, width=1366):  # noqa: F811
    with open_checked_page(browser, "", width) as page:
        page.goto(path.as_uri())
        yield page


def test_standalone_report_shows_the_worst_prompt_first_and_plays_in_step(browser, result, tmp_path):  # noqa: F811
    path = tmp_path / "sent.html"
    shutil.copy(write_evaluation_report(result), path)
    with open_report(browser, path) as page:
        group = page.locator(".group").first
        expect(group.locator(".prompt")).to_have_text(f"dogs/{MARKUP}")
        expect(group.locator(".model")).to_have_text(["first", SCRIPT_END])
        expect(page.locator("img")).to_have_count(0)
        expect(page.locator(".curve polyline")).to_have_count(2)

        expect(group.locator(".event-box")).to_be_hidden()
        group.locator(".event").press("Enter")
        assert wait_for_expression(group, READ_TIMES % 1) == pytest.approx([MUTATION_SECONDS] * 2, abs=0.01)
        expect(group.locator(".event-box")).to_be_visible()
        expect(group.locator(".active-events").first).to_contain_text("mutation")

        group.locator(".play").click()
        first, second = wait_for_expression(group, READ_TIMES % 1.6)
        assert abs(first - second) < 0.25  # one frame


def test_filters_orders_and_pages_select_rows_and_prompts(browser, result):  # noqa: F811
    with open_report(browser, write_evaluation_report(result), width=390) as page:
        expect(page.locator(".group")).to_have_count(12)
        page.locator(".next").first.click()
        expect(page.locator(".position").first).to_have_text("13 to 13 of 13")
        page.select_option("#scenario", "dogs")
        expect(page.locator("[data-length] tbody:visible").nth(1)).to_contain_text("1 of 2")
        expect(page.locator(".group").last).to_contain_text("Not scored")
        page.select_option("#scenario", "")
        page.select_option("#order", label=f"Largest regression of {SCRIPT_END}")
        expect(page.locator(".group").last.locator(".prompt")).to_have_text(f"dogs/{MARKUP}")
        page.fill("#search", "LAST")
        expect(page.locator(".prompt")).to_have_text(["dogs/last"])
        page.select_option("#length", label="9 s")
        expect(page.locator("[data-length]:visible h2")).to_have_text("9 s videos: none")
        expect(page.locator("#unscored")).to_contain_text("dogs/last.mp4")


def test_videos_over_the_size_limit_are_linked(browser, result, tmp_path):  # noqa: F811
    path = write_evaluation_report(result, max_embedded_bytes=0)
    with open_report(browser, path) as page:
        assert wait_for_expression(page.locator(".group").first, READ_TIMES % -1) == [0, 0]
    shutil.copy(path, tmp_path / "sent.html")
    with open_report(browser, tmp_path / "sent.html") as page:
        expect(page.locator(".screen").first).to_contain_text("previews directory")
