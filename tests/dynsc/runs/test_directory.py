import pytest
import torch

from dynsc.errors import DynscError
from dynsc.runs.checkpoints import Checkpoint, load_latest_checkpoint, save_checkpoint
from dynsc.runs.directory import RunDirectory
from dynsc.runs.metrics_log import append_log_row, truncate_log
from dynsc.runs.recipes import load_recipe
from dynsc.utils.files import write_atomically
from tests.support.runs import snapshot_directory

CONFIG = load_recipe("demo", ["stages.0.optimizer.learning_rate=1e-5", "stages.0.name='no'"])
INPUTS = {"weights": "abc"}


@pytest.fixture
def run(tmp_path):
    run = RunDirectory(tmp_path / "run")
    with run.acquire_lock(CONFIG, INPUTS):
        return run


def test_key_that_is_newer_than_the_run_has_its_default(run):
    config = run.config.read_text()
    assert "zero: 2\n" in config
    run.config.write_text(config.replace("zero: 2\n", ""))
    assert run.read_recipe() == CONFIG


def test_locking_an_existing_run_keeps_its_recipe_and_inputs(run):
    before = snapshot_directory(run.root)
    with run.acquire_lock(load_recipe("demo", ["seed=1"]), {"weights": "xyz"}):
        assert snapshot_directory(run.root) == before


def test_second_trainer_is_refused(run):
    with (
        run.acquire_lock(CONFIG, INPUTS),
        pytest.raises(DynscError, match="another trainer"),
        run.acquire_lock(CONFIG, INPUTS),
    ):
        pass


@pytest.mark.parametrize(
    "files",
    [
        {"config.yaml": "mine"},
        {"run.json": '{"experiment": 7}'},
        {"run.json": "[1, 2]"},
        {"run.json": "not JSON"},
        {"run.json.bak": "mine"},
        {"run.json": '{"format": 1}', "config.yaml": "seed: 1"},
        {".lock": "process 7"},
        {".lockfile": "mine"},
        {".draft-notes.md": "mine"},
    ],
    ids=str,
)
def test_directory_with_foreign_files_is_refused_and_unchanged(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    before = snapshot_directory(tmp_path)
    with (
        pytest.raises(DynscError, match=next(iter(files))),
        RunDirectory(tmp_path).acquire_lock(CONFIG, INPUTS),
    ):
        pass
    assert snapshot_directory(tmp_path) == before


def test_kill_before_config_is_written_does_not_block_the_next_start(run):
    run.config.unlink()
    with run.acquire_lock(CONFIG, INPUTS):
        assert run.read_recipe() == CONFIG


def test_only_the_trainers_own_temporary_files_are_removed(run):
    with (
        write_atomically(run.checkpoints / "a") as own,
        write_atomically(run.root / "videos" / "b") as concurrent,
    ):
        own.touch()
        concurrent.touch()
        with run.acquire_lock(CONFIG, INPUTS):
            assert (own.exists(), concurrent.exists()) == (False, True)
        own.touch()


def test_newer_format_is_refused(run):
    run.manifest.write_text('{"format": 99, "inputs": {}}')
    with pytest.raises(DynscError, match="format 99"):
        run.require_run_or_empty()


@pytest.mark.parametrize(("update", "kept"), [(0, 0), (1, 1), (5, 2)])
def test_truncation_drops_later_and_incomplete_rows(run, update, kept):
    run.metrics.write_text('{"update": 1}\n{"update": 2}\n{"upda')
    truncate_log(run.metrics, update)
    append_log_row(run.metrics, {"update": kept + 1})
    assert run.metrics.read_text().splitlines() == [f'{{"update": {n}}}' for n in range(1, kept + 2)]


def test_failed_write_keeps_the_last_checkpoint_intact(run):
    for update in (0, 5, 10):
        save_checkpoint(
            run.checkpoints, Checkpoint(update, 1.5, {"a": {"b/c": torch.ones(2) * update}}, {"x": 0.1})
        )
    with (
        pytest.raises(OSError, match="full"),
        write_atomically(run.checkpoints / "00000015.safetensors") as temporary_path,
    ):
        temporary_path.write_bytes(b"half")
        raise OSError("full")
    latest = load_latest_checkpoint(run.checkpoints)
    assert (latest.update, latest.state, latest.tensors["a"]["b/c"].tolist()) == (10, {"x": 0.1}, [10, 10])
    assert len(list(run.checkpoints.iterdir())) == 2


def zero_second_half(content):
    return content[: len(content) // 2].ljust(len(content), b"\0")


@pytest.mark.parametrize(
    "damage",
    [
        zero_second_half,
        lambda content: content[:-1] + bytes([content[-1] ^ 1]),
        lambda content: content[:-8],
        lambda content: content.replace(b"0.125", b"0.126"),
        lambda content: content.replace(b"sha256", b"sha255"),
        lambda content: content.replace(b"a/b", b"a/c"),
    ],
    ids=["zeroed half", "flipped bit", "truncated", "state", "checksum key", "tensor name"],
)
def test_damaged_checkpoint_is_refused(run, damage):
    save_checkpoint(run.checkpoints, Checkpoint(3, 1.5, {"a": {"b": torch.ones(1000)}}, {"x": 0.125}))
    [path] = run.checkpoints.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DynscError, match=r"00000003\.safetensors is damaged"):
        load_latest_checkpoint(run.checkpoints)
