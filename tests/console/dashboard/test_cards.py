"""The status cards of runs in each state."""

import gc
import os
import shutil
import time
import weakref
from pathlib import Path

import pytest

from dynsc.runs.directory import RunDirectory
from dynsc.runs.metrics_log import append_log_row
from dynsc.runs.summary import EarlyStop, RetentionResult, RunSummary
from dynsc_console.dashboard.cards.forecasts import build_forecast_card, estimate_remaining_time
from dynsc_console.dashboard.cards.state import build_health_cards, build_state_card
from dynsc_console.dashboard.cards.timing import build_timing_card, compute_phase_fractions
from dynsc_console.dashboard.cards.trends import build_trend_card
from dynsc_console.dashboard.cards.verdicts import build_validity_card
from dynsc_console.dashboard.pages import render_page
from dynsc_console.dashboard.runs import RunReader
from tests.support.run_directories import (
    create_comparison,
    create_log_row,
    create_stage_summary,
    finish_run,
    start_run,
    write_log_rows,
    write_status,
)

GOOD, BETTER, FROZEN = create_comparison(0.3), create_comparison(0.6), create_comparison(0.9, motion=0.01)
NOISE, WORSE = create_comparison(0.05, noise=0.5), create_comparison(-0.3)
SLIGHTLY_WORSE = create_comparison(-0.05, noise=0.5)
FORMAT_1_DIRECTORY = Path(__file__).parents[2] / "stored" / "format-1"


@pytest.fixture
def run(tmp_path):
    return start_run(tmp_path / "run")


def read_snapshot(run):
    """Also assert that the run's page renders."""
    snapshot = RunReader(run).read_snapshot("run")
    assert render_page("run", run=snapshot, is_single_run=True).status_code == 200
    return snapshot


def format_card(card):
    return f"{card.tone}: {card.headline}"


@pytest.mark.parametrize(
    ("evaluations", "report", "expected_trend", "expected_validity"),
    [
        ([], None, "plain: Too early to tell", "plain: Not measured yet"),
        ([GOOD, BETTER], None, "good: Yes", "good: Valid so far: +60.0%"),
        ([GOOD, GOOD, GOOD], None, "plain: It has plateaued", "good: Valid so far: +30.0%"),
        ([NOISE], None, "warn: Not clearly", "warn: No gain proven"),
        ([WORSE], None, "bad: No, it is worse", "bad: Worse than the base"),
        ([SLIGHTLY_WORSE], None, "warn: Not clearly", "warn: No gain proven"),
        ([GOOD], WORSE, "bad: Worse than the base", "bad: Worse than the base"),
        ([FROZEN], None, "bad: No valid gain", "bad: Not valid so far"),
        ([GOOD, FROZEN], None, "warn: It did until update 20", "good: Valid so far: +30.0%"),
        ([BETTER, GOOD], None, "warn: It did until update 20", "good: Valid so far: +60.0%"),
        ([GOOD, BETTER], GOOD, "good: Yes, it improved", "good: Valid: +30.0%"),
        ([GOOD, BETTER], FROZEN, "bad: No valid gain", "bad: Not valid"),
        ([GOOD, BETTER], NOISE, "warn: No gain proven", "warn: No gain proven"),
    ],
)
def test_only_a_valid_gain_has_the_good_tone(run, evaluations, report, expected_trend, expected_validity):
    write_log_rows(run, 1, 60, dict(zip((20, 40, 60), evaluations, strict=False)))
    if report:
        finish_run(run, report)
    assert (
        format_card(build_trend_card(read_snapshot(run))),
        format_card(build_validity_card(read_snapshot(run))),
    ) == (expected_trend, expected_validity)


@pytest.mark.parametrize("row_overrides", [{"reward": -9}, {"drift": {"size": 0.5}}])
def test_trend_card_warns_of_a_collapse_before_the_next_evaluation(run, row_overrides):
    write_log_rows(run, 1, 25, {20: GOOD})
    for update in range(26, 36):
        append_log_row(run.metrics, create_log_row(update, -0.6) | row_overrides)
    assert format_card(build_trend_card(read_snapshot(run))) == "warn: In doubt"


@pytest.mark.parametrize(
    ("status", "expected", "cause"),
    [
        ({}, "good: Running", ""),
        ({"idle": 200}, "good: Running", ""),
        ({"idle": 4000, "patience": 5000}, "good: Running", ""),
        ({"idle": 400}, "bad: Stalled", "No progress for 7 min"),
        ({"idle": 40, "workers": 0}, "bad: Stalled", "no worker is alive"),
        ({"idle": 40, "servers": {"a": "down"}}, "bad: Stalled", "no reward server answers"),
        ({"idle": 40, "servers": {"a": "down", "b": "ready"}}, "good: Running", ""),
        ({"ago": 7200}, "bad: Dead", "No heartbeat for 2 h 0 min"),
        ({"state": "failed", "error": "disk full"}, "bad: Failed", "disk full"),
        ({"state": "interrupted"}, "warn: Interrupted", "The same command resumes"),
    ],
)
def test_state_card_follows_the_status_file(run, status, expected, cause):
    write_log_rows(run, 1, 5)
    write_status(run, **status)
    snapshot = read_snapshot(run)
    assert format_card(build_state_card(snapshot)) == expected and cause in build_state_card(snapshot).detail
    assert build_forecast_card(snapshot).headline.startswith("In about") == (expected == "good: Running")
    assert bool(build_health_cards(snapshot)) == (
        build_state_card(snapshot).headline in ("Running", "Stalled")
    )


def test_timing_is_split_by_phase_and_forecast_counts_evaluations_and_report(run):
    write_log_rows(run, 1, 40, {20: GOOD, 40: GOOD})
    os.utime(run.metrics, (time.time() - 100,) * 2)
    snapshot = read_snapshot(run)
    assert list(compute_phase_fractions(snapshot).values()) == pytest.approx(
        [240 / 464, 120 / 464, 64 / 464, 40 / 464]
    )
    assert format_card(build_timing_card(snapshot)) == "plain: 52% on sampling and scoring"
    assert estimate_remaining_time(snapshot).run_seconds == pytest.approx(19 * 10 + 32 + 2 * 512 * 32 / 128)


def test_curriculum_counts_updates_from_an_early_stop(tmp_path):
    run = start_run(tmp_path / "run", recipe="demo-curriculum")
    write_log_rows(run, 1, 30, {10: GOOD})
    first = create_stage_summary(
        GOOD, 10, updates=30, seconds=400, stop=EarlyStop(kind="stalled", reason="no better")
    )
    first.write(run.get_stage_directory("nft-5s", last=False).result)
    assert (
        "comes at update 38. Stage nft-5s ended as: valid: +30.0%"
        in build_validity_card(read_snapshot(run)).detail
    )

    write_log_rows(run, 31, 38, {38: FROZEN}, "nft-10s")
    write_status(run)
    snapshot = read_snapshot(run)
    assert (snapshot.current_stage.name, snapshot.completed_updates, snapshot.planned_updates) == (
        "nft-10s",
        38,
        58,
    )
    assert format_card(build_validity_card(snapshot)) == "bad: Not valid so far"
    assert (
        build_forecast_card(snapshot).headline.endswith("or more")
        and estimate_remaining_time(snapshot).run_seconds > estimate_remaining_time(snapshot).stage_seconds
    )

    shorter = [RetentionResult(stage="nft-5s", clip_seconds=5, comparison=FROZEN)]
    second = create_stage_summary(
        GOOD, 8, updates=8, stop=EarlyStop(kind="collapsed", reason="it froze"), shorter=shorter
    )
    RunSummary.from_stages([first, second]).write(run.summary)
    snapshot = read_snapshot(run)
    assert (format_card(build_state_card(snapshot)), format_card(build_trend_card(snapshot))) == (
        "bad: Collapsed",
        "bad: No, it collapsed",
    )
    assert (
        build_validity_card(snapshot).tone == "warn"
        and "update 38. Measured again at 5 s: not" in build_validity_card(snapshot).detail
    )


def test_rendering_a_page_does_not_keep_its_snapshot_alive(run):
    gc.disable()
    try:
        reference = weakref.ref(read_snapshot(run))
        assert reference() is None
    finally:
        gc.enable()


def test_inherited_gain_is_not_reported_as_improvement(tmp_path):
    run, first = (
        start_run(tmp_path / "run", recipe="demo-curriculum"),
        create_stage_summary(GOOD, 40, updates=40),
    )
    write_log_rows(run, 1, 40, {40: GOOD})
    first.write(run.get_stage_directory("nft-5s", last=False).result)
    write_log_rows(run, 41, 48, {48: GOOD}, "nft-10s")
    assert format_card(build_trend_card(read_snapshot(run))) == "plain: It holds a gain"
    write_log_rows(run, 49, 56, {56: BETTER}, "nft-10s")
    assert format_card(build_trend_card(read_snapshot(run))) == "good: Yes"
    RunSummary.from_stages([first, create_stage_summary(GOOD, 0, updates=16)]).write(run.summary)
    assert format_card(build_trend_card(read_snapshot(run))) == "warn: No further"


def test_fine_tuning_is_judged_by_its_validation_loss(tmp_path):
    run = start_run(tmp_path / "run", recipe="shapes-sft")
    base = {"stage": read_snapshot(run).current_stage.name, "loss": 1.0, "grad_norm": 1.0}
    tones = []
    for update, loss in enumerate((None, 0.5, 0.8, 1.5), start=1):
        first = {"initial_validation_loss": 1.0} if update == 1 else {}
        append_log_row(
            run.metrics, base | first | {"update": update, "seconds": 2.0 * update, "validation_loss": loss}
        )
        tones.append(build_trend_card(read_snapshot(run)).tone)
    assert tones == ["plain", "good", "warn", "bad"]
    assert (build_timing_card(read_snapshot(run)).headline, build_validity_card(read_snapshot(run)).tone) == (
        "75% on training",
        "plain",
    )


def test_format_1_run_without_status_file_opens_as_not_running(tmp_path):
    run = RunDirectory(shutil.copytree(FORMAT_1_DIRECTORY / "run", tmp_path / "run"))
    os.utime(run.metrics, (0, 0))
    snapshot = read_snapshot(run)
    assert (
        snapshot.completed_updates,
        build_state_card(snapshot).headline,
        build_timing_card(snapshot).headline,
    ) == (3, "Not running", "Not recorded")
    shutil.copy(FORMAT_1_DIRECTORY / "summary.json", run.summary)
    assert (
        build_state_card(read_snapshot(run)).headline,
        build_validity_card(read_snapshot(run)).headline,
    ) == ("Finished", "Not valid")


def test_format_1_log_row_with_a_negative_gain_is_not_valid(run):
    append_log_row(run.metrics, create_log_row(20) | {"evaluation": WORSE.model_dump() | {"faults": []}})
    stage_log = read_snapshot(run).current_stage.log
    assert (stage_log.evaluations["valid"].tolist(), stage_log.best) == ([0], None)
