"""The status file and the trackers, around the real loop and on their own."""

import os
import sys
import threading

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dynsc import DynscError
from dynsc.exchange.local import LocalExchange
from dynsc.runs.directory import RunDirectory
from dynsc.runs.status import MIN_STALL_TIMEOUT_SECONDS, QueueStatus, RunStatus
from dynsc_trainer.monitoring import monitor as monitor_module
from dynsc_trainer.monitoring import options, trackers
from dynsc_trainer.monitoring.monitor import Monitor
from dynsc_trainer.monitoring.options import MonitoringOptions
from dynsc_trainer.monitoring.stall_detection import FIRST_UPDATE_TIMEOUT_SECONDS, StallDetector
from tests.support.run_directories import create_comparison, create_log_row, create_stage_summary, start_run
from tests.support.runs import load_short_demo, snapshot_directory
from tests.support.waiting import find_free_port, wait_until


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(monitor_module, "HEARTBEAT_SECONDS", 0.02)
    return start_run(tmp_path / "run")


def read_status(run):
    wait_until(run.status.exists)
    return RunStatus.read(run.status)


@pytest.mark.slow
def test_status_records_each_outcome_but_not_a_rejected_start(train_in_process, tmp_path):
    recipe, run = load_short_demo("updates=2", "stages.0.checkpoint_every=1"), RunDirectory(tmp_path / "run")

    def raise_memory_error(scores):
        raise MemoryError("no room\nfor this")

    with pytest.raises(MemoryError):
        train_in_process("run", recipe, alter_scores=raise_memory_error)
    status = read_status(run)
    assert (status.state, status.error, status.activity) == ("failed", "MemoryError: no room", "preparing")

    with pytest.raises(KeyboardInterrupt):
        train_in_process("run", recipe, stop_after=1)
    status = read_status(run)
    assert (status.state, status.error, status.update, status.updates) == ("interrupted", None, 1, 2)

    manifest = run.manifest.read_text()
    run.manifest.write_text(manifest.replace("shapes@", "other@"))
    before = snapshot_directory(run.root)
    with pytest.raises(DynscError, match="different preset"):
        train_in_process("run", recipe)
    assert snapshot_directory(run.root) == before

    run.manifest.write_text(manifest)
    train_in_process("run", recipe)
    assert (read_status(run).state, read_status(run).update) == ("finished", 2)


@pytest.mark.slow
def test_heartbeat_continues_during_a_task_and_each_task_counts_as_progress(run, server):
    semaphore, unreachable_url = threading.Semaphore(0), f"http://127.0.0.1:{find_free_port()}"
    monitor = Monitor(load_short_demo(), run, MonitoringOptions(server=f"{server},{unreachable_url}"))
    with monitor.serve_metrics(), monitor.run_heartbeat():
        exchange = LocalExchange(lambda task: semaphore.acquire() and task)
        monitor.watch_exchange(exchange)
        pending = exchange.submit("abc")
        results = []
        waiter = threading.Thread(
            target=lambda: results.extend(future.result() for future in pending), daemon=True
        )
        waiter.start()
        wait_until(
            lambda: (
                read_status(run).queue == QueueStatus(workers=1, queued=2, running=1)
                and read_status(run).servers
            )
        )
        first = read_status(run)
        wait_until(lambda: read_status(run).beat > first.beat)
        assert read_status(run).progressed == first.progressed
        assert first.servers == {server: "ready", unreachable_url: "down"}
        semaphore.release()
        wait_until(lambda: read_status(run).progressed > first.progressed)
        semaphore.release(2)
        waiter.join()
    assert results == list("abc")


def test_stall_timeout_adapts_to_the_progress_intervals():
    now = 0
    detector = StallDetector(lambda: now)
    assert detector.timeout == FIRST_UPDATE_TIMEOUT_SECONDS
    for now in range(100, 9001, 100):  # noqa: B007 (the clock reads it)
        detector.record_progress()
    assert detector.timeout == 9000
    now += 2000
    detector.record_progress(is_update=True)
    assert detector.timeout == 6000
    detector.begin_stage()
    now += 1
    detector.record_progress(is_update=True)
    assert detector.timeout == MIN_STALL_TIMEOUT_SECONDS


@pytest.mark.slow
def test_tensorboard_repeats_no_update_after_a_resume_and_keeps_invalid_gains_apart(run, monkeypatch):
    monkeypatch.setattr(
        "accelerate.PartialState.__init__",
        lambda *_: pytest.raise_memory_error("accelerate's state was created"),
    )
    comparisons = {2: create_comparison(0.9, motion=0.01), 4: create_comparison(0.3)}
    for updates, reward in (((1, 2, 3), -2.0), ((3, 4), -1.0)):
        monitor = Monitor(load_short_demo(), run, MonitoringOptions("TensorBoard"))
        with monitor.run_heartbeat():
            for update in updates:
                monitor.log_update(create_log_row(update, reward, comparisons.get(update)))
            if update == 4:
                monitor.log_report(create_stage_summary(create_comparison(0.25)))
    events = EventAccumulator(str(run.root / "tensorboard")).Reload()

    def read_scalars(tag):
        return [(event.step, round(event.value, 3)) for event in events.Scalars(tag)]

    assert read_scalars("reward") == [(1, -2), (2, -2), (3, -1), (4, -1)]
    assert read_scalars("evaluation/gain/mean") == [(4, 0.3)]
    assert read_scalars("evaluation/invalid_gain/mean") == [(2, 0.9)]
    assert read_scalars("report/gain/mean") == [(4, 0.25)]


@pytest.mark.slow
def test_wandb_offline_gets_the_values_and_not_the_command_line(run, monkeypatch, tmp_path, caplog):
    wandb = pytest.importorskip("wandb")
    directories = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "CACHE", "DATA")}
    monkeypatch.setattr(os, "environ", os.environ | directories)
    monkeypatch.setattr(sys, "argv", ["dynsc", "train", "--redis", "redis://:hunter2@127.0.0.1"])
    monitor = Monitor(load_short_demo(), run, MonitoringOptions("wandb-offline"))
    try:
        with monitor.run_heartbeat():
            monitor.log_update(create_log_row(1, -0.4375, create_comparison()))
    finally:
        wandb.teardown()
    assert not [record for record in caplog.records if record.name == trackers.__name__]
    [directory] = (run.root / "wandb").glob("offline-run-*")
    [stored] = directory.glob("*.wandb")
    assert all(
        part in stored.read_bytes() for part in (b"-0.4375", b"evaluation/gain/mean", b"builtin:shapes")
    )
    assert not any(
        b"hunter2" in content
        for content in [stored.read_bytes(), *snapshot_directory(directory / "files").values()]
    )


@pytest.mark.parametrize("hangs", [False, True])
def test_tracker_that_fails_or_hangs_does_not_end_the_run(run, monkeypatch, caplog, hangs):
    released = threading.Event()

    def open_failing_writer(*_, **__):
        if hangs:
            released.wait()
        raise OSError("the disk is full")

    monkeypatch.setattr(trackers, "open_tensorboard", open_failing_writer)
    monkeypatch.setattr(trackers, "CLOSE_TIMEOUT_SECONDS", 0.01)
    monitor = Monitor(load_short_demo(), run, MonitoringOptions("tensorboard"))
    with monitor.run_heartbeat():
        monitor.log_update(create_log_row(1))
        monitor.log_update(create_log_row(2))
    assert read_status(run).state == "finished"
    released.set()
    assert wait_until(lambda: caplog.messages) == [
        "The run continues without tensorboard, which failed: the disk is full"
    ]


def test_invalid_options_are_rejected(run, server, monkeypatch):
    with pytest.raises(DynscError, match="no tracker 'tensorbored'; choose from tensorboard"):
        MonitoringOptions("tensorboard, tensorbored")
    taken = MonitoringOptions(metrics_port=int(server.rpartition(":")[2]))
    with (
        pytest.raises(DynscError, match="can't serve metrics"),
        Monitor(load_short_demo(), run, taken).serve_metrics(),
    ):
        pass
    monkeypatch.setattr(options, "find_spec", lambda name: None)
    with pytest.raises(DynscError, match="needs the wandb extra"):
        MonitoringOptions("wandb")
