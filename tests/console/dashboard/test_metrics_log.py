"""Incremental reading of the metrics log, and downsampling for the charts."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynsc.runs.metrics_log import append_log_row, truncate_log
from dynsc_console.dashboard import metrics_log as log_module
from dynsc_console.dashboard.downsampling import (
    EVALUATION_BUCKET_COUNT,
    MAX_LINE_POINTS,
    downsample_evaluations,
    downsample_line,
)
from dynsc_console.dashboard.metrics_log import EVALUATION_DTYPE, MetricsLogReader
from tests.support.run_directories import create_comparison, create_log_row, start_run, write_log_rows

STAGE = "nft-5s"


@pytest.fixture
def run(tmp_path):
    return start_run(tmp_path / "run")


def read_stage_log(reader, run):
    reader.read_new_rows(run.metrics, STAGE)
    return reader.stages[STAGE]


@given(st.lists(st.floats(0, 1), max_size=6))
def test_log_is_read_identically_in_any_chunks(tmp_path_factory, fractions):
    evaluations = {
        2: create_comparison(0.2),
        4: create_comparison(0.4),
        6: create_comparison(0.9, motion=0.01),
        8: create_comparison(0.3),
    }
    text = "".join(
        json.dumps(create_log_row(update, -update, evaluations.get(update))) + "\n" for update in range(1, 10)
    ).encode()
    path, reader = tmp_path_factory.mktemp("log") / "metrics.jsonl", MetricsLogReader()
    for fraction in [*sorted(fractions), 1]:
        path.write_bytes(text[: round(fraction * len(text))])
        reader.read_new_rows(path, STAGE)
    stage = reader.stages[STAGE]
    assert (stage.rows["reward"].tolist(), reader.damaged_line_count) == (list(range(-1, -10, -1)), 0)
    assert stage.evaluations["valid"].tolist() == [1, 1, 0, 1]
    assert (stage.best, stage.latest) == ((4, evaluations[4]), (8, evaluations[8]))
    assert stage.evaluations["sr_mean"] == pytest.approx([-0.2, -0.4, -0.9, -0.3])


def test_only_new_lines_are_parsed(run, monkeypatch):
    reader, parsed = MetricsLogReader(), []
    monkeypatch.setattr(log_module, "CHUNK_BYTES", 2000)
    write_log_rows(run, 1, 50)
    read_stage_log(reader, run)
    monkeypatch.setattr(log_module, "from_json", lambda line: parsed.append(line) or json.loads(line))
    write_log_rows(run, 51, 52)
    assert (len(read_stage_log(reader, run).rows), len(parsed)) == (52, 2)


@pytest.mark.parametrize("last_update", [3, 8])
def test_rows_truncated_by_a_resume_are_dropped(run, last_update):
    reader = MetricsLogReader()
    write_log_rows(run, 1, 5, {4: create_comparison()})
    assert read_stage_log(reader, run).best
    truncate_log(run.metrics, 2)
    for update in range(3, last_update + 1):
        append_log_row(run.metrics, create_log_row(update, reward=7))
    stage = read_stage_log(reader, run)
    assert stage.rows["reward"][2:].tolist() == [7] * (last_update - 2)
    assert stage.best is None


def test_damaged_lines_are_counted_and_skipped(run):
    append_log_row(run.metrics, create_log_row(1, reward=float("nan")))
    with run.metrics.open("ab") as file:
        file.write(b"\0\0\xff\n\n[]\n{}\n")
    append_log_row(run.metrics, create_log_row(2))
    reader = MetricsLogReader()
    assert (read_stage_log(reader, run).rows["update"].tolist(), reader.damaged_line_count) == ([1, 2], 3)


@given(st.integers(0, 99_999))
def test_downsampled_line_keeps_a_spike(index):
    y = np.ones(100_000)
    y[index], y[index - 1] = -50, np.nan
    downsampled = downsample_line(np.arange(len(y)), y, smooth=True)
    assert (len(downsampled["x"]), min(downsampled["low"]), max(downsampled["high"])) == (
        MAX_LINE_POINTS,
        -50,
        1,
    )
    assert abs(downsampled["x"][np.argmin(downsampled["y"])] - index) < len(y) / MAX_LINE_POINTS


@given(st.integers(0, 9_999), st.booleans())
def test_downsampling_keeps_an_evaluation_that_differs_from_its_neighbors(index, valid):
    evaluations = np.zeros(10_000, EVALUATION_DTYPE)
    evaluations["update"], evaluations["valid"] = range(len(evaluations)), not valid
    evaluations["valid"][index] = valid
    kept = downsample_evaluations(evaluations)["update"]
    assert {index, 9_999} <= set(kept) and len(kept) <= EVALUATION_BUCKET_COUNT + 1
