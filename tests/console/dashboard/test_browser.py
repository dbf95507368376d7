"""The dashboard in headless Chromium."""

import json
import os
import re
import shutil
import time
from contextlib import ExitStack, contextmanager

import pytest
from playwright.sync_api import expect

from dynsc_console.dashboard.app import create_app
from dynsc_reward_server.http_server import serve_in_background
from tests.support.browser import browser, open_checked_page, read_paused_frame, wait_for_expression  # noqa: F401
from tests.support.run_directories import (
    HTML,
    create_comparison,
    finish_run,
    start_run,
    store_rollout_preview,
    store_samples,
    write_log_rows,
    write_status,
)
from tests.support.waiting import wait_until

FRESH_HEARTBEAT_AGE = -3600
"""A heartbeat that stays fresh, however slow the test is."""
IS_PLAYING = "video => video.currentTime > 0.3 && video.getVideoPlaybackQuality().totalVideoFrames > 1"


@pytest.fixture
def open_page(browser, tmp_path):  # noqa: F811
    """The page stays open after the block, which stops the server."""
    with ExitStack() as pages:

        @contextmanager
        def open_page(path="", width=1366, token=None):
            with serve_in_background(create_app([tmp_path], token)) as url:
                page = pages.enter_context(open_checked_page(browser, url.removeprefix("http://"), width))
                page.goto(f"{url.replace('//', f'//me:{token}@') if token else url}/{path}")
                yield page

        yield open_page


def get_card_headlines(page):
    return page.locator(".card strong")


@pytest.mark.slow
def test_run_page_follows_the_log_the_heartbeat_and_the_connection(open_page, tmp_path):
    run = start_run(tmp_path / "live")
    write_log_rows(run, 1, 15)
    write_status(run, FRESH_HEARTBEAT_AGE)
    with open_page("run?run=live", token="secret") as page:
        expect(page.locator(".badge")).to_have_text("Running")
        expect(page.locator(".health")).to_contain_text("Workers 2 alive")
        reward = page.locator(".plot").first
        wait_for_expression(reward, "plot => plot.data?.at(-1).x.length === 15")

        write_log_rows(run, 16, 25, {20: create_comparison()})
        expect(get_card_headlines(page)).to_contain_text(
            ["Yes", "Valid so far: +30.0%", "on sampling", "In about"]
        )
        wait_for_expression(reward, "plot => plot.data.at(-1).x.length === 25")
        expect(page.locator(".card").last).to_be_in_viewport(ratio=1)

        box = reward.bounding_box()
        page.mouse.move(box["x"] + 200, box["y"] + 100)
        page.mouse.down()
        page.mouse.move(box["x"] + 400, box["y"] + 100, steps=3)
        page.mouse.up()
        wait_for_expression(reward, "plot => plot.data.at(-1).x.length < 15")
        assert "first=" in page.url and "last=" in page.url
        page.reload()
        wait_for_expression(reward, "plot => plot.data?.at(-1).x.length < 15")
        page.get_by_role("button", name="Show all updates").first.click()
        wait_for_expression(reward, "plot => plot.data.at(-1).x.length === 25")
        assert page.url.endswith("run?run=live")

        write_status(run, ago=600)
        expect(page.locator(".badge.bad")).to_have_text("Dead")
        expect(page).to_have_title("Dead: live · dynsc")
    expect(page.locator("#offline")).to_be_visible()


@pytest.mark.slow
def test_finished_runs_videos_play_in_step_and_its_prompt_stays_text(open_page, tmp_path, shapes):
    run = start_run(tmp_path / "done")
    write_log_rows(run, 1, 60, {60: create_comparison()})
    finish_run(run, create_comparison())
    store_samples(run, shapes, [HTML, "second"])
    with open_page("run?run=done") as page:
        expect(get_card_headlines(page)).to_contain_text(
            ["Yes, it improved", "Valid: +30.0%", "sampling", "It has ended"]
        )
        section = page.locator("#report-videos")
        section.scroll_into_view_if_needed()
        expect(section.locator(".prompt")).to_have_text(HTML)
        expect(section.locator(".pair-list span")).to_have_text([HTML, "second"])
        expect(section.locator(".note")).to_be_empty()
        players = section.locator("video").all()
        for player in players:
            wait_for_expression(player, IS_PLAYING)

        section.get_by_role("button", name="disappearance").click()
        base, trained = map(read_paused_frame, players)
        assert (base["seconds"], trained["seconds"]) == pytest.approx((3, 3), abs=0.3)
        section.get_by_label("Tracks").uncheck()
        wait_until(lambda: read_paused_frame(players[0])["red"] < base["red"] - 1500)
        assert read_paused_frame(players[0])["seconds"] == pytest.approx(base["seconds"])
        assert page.evaluate("window.hacked") is None and not section.locator("img, b").count()


@pytest.mark.slow
def test_videos_show_all_events_and_return_after_an_outage_and_a_replaced_run(open_page, tmp_path, shapes):
    run, replacement = start_run(tmp_path / "done"), start_run(tmp_path / ".replacement")
    for directory in (run, replacement):
        write_log_rows(directory, 1, 60, {60: create_comparison(0.668)})
        finish_run(directory, create_comparison(0.342))
    store_samples(run, shapes, ["first", "second"])
    shutil.copytree(run.sample_scores.parent, replacement.sample_scores.parent)
    row = json.loads(run.sample_scores.read_text().splitlines()[0]) | {"prompt": "replaced"}
    row["base"]["events"] *= 6
    replacement.sample_scores.write_text(json.dumps(row) + "\n")
    with open_page("run?run=done") as page:
        cards = page.locator(".cards").inner_text()
        assert "final report measured a gain of +34.2%" in cards and "66.8" not in cards

        section = page.locator("#report-videos")
        section.scroll_into_view_if_needed()
        wait_for_expression(section.locator("video").first, IS_PLAYING)
        page.context.set_offline(True)
        section.get_by_label("Order").select_option("worse")
        expect(section.locator(".empty-message")).to_contain_text("can't be listed")
        page.context.set_offline(False)
        wait_for_expression(section.locator("video").first, IS_PLAYING)
        page.context.set_offline(True)
        section.get_by_role("button", name="second").click()
        expect(section.locator(".note")).to_contain_text("can't be shown")
        page.context.set_offline(False)
        wait_for_expression(section.locator("video").first, IS_PLAYING)
        expect(section.locator(".note")).to_be_empty()

        run.root.rename(tmp_path / ".old")
        replacement.root.rename(run.root)
        section.scroll_into_view_if_needed()
        expect(section.locator(".prompt")).to_have_text("replaced")
        wait_for_expression(section.locator("video").first, IS_PLAYING)
        events = section.locator(".event-list").first
        expect(events.get_by_role("button")).to_have_count(6)
        assert events.evaluate("list => list.scrollHeight === list.clientHeight")


@pytest.mark.slow
def test_rollouts_appear_from_the_first_update_and_time_advances_during_the_report(
    open_page, tmp_path, shapes
):
    run = start_run(tmp_path / "live")
    write_status(run, FRESH_HEARTBEAT_AGE)
    with open_page("run?run=live") as page:
        section = page.locator("#rollouts")
        section.scroll_into_view_if_needed()
        store_rollout_preview(run, shapes, 1, HTML)
        write_log_rows(run, 1, 1)
        expect(section.locator("figcaption")).to_have_text(["Best, update 1", "Worst, update 1"])
        expect(section.locator(".prompt")).to_have_text(HTML)
        expect(page.locator(".card").first).to_contain_text("The mean training reward of 1 update is -0.98")
        worst = section.locator("video").last
        wait_for_expression(worst, "video => video.readyState >= 2")
        section.get_by_role("button", name="disappearance").click()
        annotated_count = read_paused_frame(worst)["red"]
        section.get_by_label("Tracks").uncheck()
        wait_until(lambda: read_paused_frame(worst)["red"] < annotated_count - 1500)

        store_rollout_preview(run, shapes, 5, "later")
        write_log_rows(run, 2, 60)
        os.utime(run.metrics, (time.time() - 3600,) * 2)
        write_status(run, FRESH_HEARTBEAT_AGE, activity="writing the report")
        expect(section.locator(".pair-list span")).to_have_text(["later", HTML])
        expect(section.locator("[aria-current] span")).to_have_text(HTML)
        expect(page.locator(".card").nth(2)).to_contain_text(re.compile(r"1 h 1\d min in total"))


@pytest.mark.slow
def test_failed_run_with_invalid_gain_has_no_good_tone_on_a_phone(open_page, tmp_path):
    run = start_run(tmp_path / "failed")
    write_log_rows(run, 1, 25, {20: create_comparison(0.9, motion=0.01)})
    write_status(run, state="failed", error=HTML + "x" * 200)
    with open_page("run?run=failed", width=390) as page:
        expect(page.locator("#summary .banner.bad")).to_contain_text(HTML)
        expect(get_card_headlines(page)).to_contain_text(
            ["No valid gain", "Not valid so far", "", "Not until it is resumed"]
        )
        expect(page.locator(".good")).to_have_count(0)
        gain = page.locator(".plot").nth(1)
        gain.scroll_into_view_if_needed()
        assert wait_for_expression(
            gain, "p => p.data?.filter(t => t.x.length).map(t => t.marker.symbol)"
        ) == ["x"]


@pytest.mark.slow
def test_new_runs_are_listed_and_compared(open_page, tmp_path):
    name = "<img src=x onerror=hacked=1> %{y} #&?"
    with open_page() as page:
        expect(page.get_by_text("No runs here yet")).to_be_visible()
        first, empty = start_run(tmp_path / name, "seed=7"), start_run(tmp_path / "empty")
        write_status(empty, FRESH_HEARTBEAT_AGE)
        page.get_by_role("link", name="empty").click()
        expect(get_card_headlines(page)).to_contain_text(
            ["Too early", "Not measured yet", "Setup", "Too early"]
        )
        expect(page.locator("#report-videos .empty-message")).to_be_visible()

        page.get_by_role("link", name="All runs").click()
        for box in page.get_by_role("checkbox").all():
            box.check()
        start_run(tmp_path / "another")
        write_log_rows(first, 1, 5)
        expect(page.get_by_role("checkbox")).to_have_count(3)
        expect(page.get_by_text("5 of 60 updates")).to_be_visible()
        page.get_by_role("button", name="Compare").click()
        expect(page.locator(".run-name a")).to_have_text([name, "empty"])
        expect(page.locator("#differences td")).to_have_text(["seed", "7", "0"])
        plot = page.locator(".plot").first
        wait_for_expression(
            plot, "plot => plot.data && (Plotly.Fx.hover(plot, [{ curveNumber: 0, pointNumber: 1 }]), 1)"
        )
        expect(plot.locator(".hovertext")).to_contain_text(name)
        assert page.evaluate("window.hacked") is None
