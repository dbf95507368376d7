from contextlib import nullcontext, suppress

import pytest
import torch

from dynsc import RewardClient
from dynsc.exchange.artifacts import ArtifactStore
from dynsc.exchange.local import LocalExchange
from dynsc.metrics import gain
from dynsc.runs.directory import RunDirectory
from dynsc.runs.generator_cache import GeneratorCache
from dynsc_rollout_workers.worker import RolloutWorker
from dynsc_trainer.nft import evaluation, report
from dynsc_trainer.runner import run_stages
from tests.support.mock_worker import MockWorker
from tests.support.runs import GAIN_OFFSET


@pytest.fixture
def train_in_process(server, tmp_path):
    def train_in_process(
        name,
        recipe,
        stop_after=None,
        alter_scores=lambda scores: scores,
        on_task=lambda task: None,
        url=server,
    ):
        """`stop_after` is an update count or a status. `alter_scores` transforms the scores that the
        worker receives, and `on_task` is called with each task."""
        run, cpu = RunDirectory(tmp_path / name), torch.device("cpu")

        class Client(RewardClient):
            def score(self, videos, **options):
                return alter_scores(super().score(videos, **options))

        def interrupt_run(done, status):
            if stop_after in (done, status):
                raise KeyboardInterrupt

        with Client(url) as client:
            worker = RolloutWorker(GeneratorCache(cpu, run), ArtifactStore(run.artifacts), client)
            exchange = LocalExchange(lambda task: on_task(task) or worker(task))
            return run, run_stages(
                recipe, run, GeneratorCache(cpu, run), lambda: nullcontext(exchange), interrupt_run
            )

    return train_in_process


@pytest.fixture(scope="session")
def shared_generators(tmp_path_factory):
    return GeneratorCache(torch.device("cpu"), RunDirectory(tmp_path_factory.mktemp("unused")))


@pytest.fixture
def train_with_mock_worker(shared_generators, tmp_path):
    def train_with_mock_worker(name, recipe, stop_after=None, **options):
        """The real trainer, with nothing sampled or scored. `options` are `MockWorker`'s."""
        run = RunDirectory(tmp_path / name)
        worker = MockWorker(shared_generators, ArtifactStore(run.artifacts), **options)

        def interrupt_run(done, status):
            if done == stop_after:
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt):
            run_stages(
                recipe, run, shared_generators, lambda: nullcontext(LocalExchange(worker)), interrupt_run
            )
        return run

    return train_with_mock_worker


@pytest.fixture
def valid_gains(monkeypatch):
    """Six videos give a valid gain only by chance, so each comparison is made valid. Their order is kept."""

    def compare_scores(base, trained):
        comparison = gain.compare_scores(base, trained)
        shifted = gain.Gain(**{name: value + GAIN_OFFSET for name, value in comparison.gain})
        return comparison.model_copy(update={"gain": shifted, "faults": []})

    monkeypatch.setattr(evaluation, "compare_scores", compare_scores)
    monkeypatch.setattr(report, "compare_scores", compare_scores)
    monkeypatch.setattr(report, "MIN_REPORT_VIDEOS", 2)
