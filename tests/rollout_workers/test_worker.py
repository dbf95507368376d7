import threading
from functools import cache, partial

import numpy as np
import pytest
import torch

from dynsc import DynscError, RewardClient
from dynsc.config.model import AdapterConfig, ClipShape, ModelConfig, SamplerConfig
from dynsc.exchange.artifacts import ArtifactStore
from dynsc.exchange.local import LocalExchange
from dynsc.exchange.messages import (
    DescribeServerResult,
    DescribeServerTask,
    EncodePromptsTask,
    PublishedAdapter,
    RolloutTask,
    SampleSpec,
)
from dynsc.generators.families.registry import load_generator
from dynsc.generators.lora.adapters import create_lora_policy, get_adapter_weights
from dynsc.video.sources import open_video
from dynsc_rollout_workers.worker import RolloutWorker
from tests.support.models import perturb_weights

MODEL, LORA = ModelConfig(path="builtin:shapes"), AdapterConfig(rank=4)
GENERATORS = cache(partial(load_generator, device=torch.device("cpu")))


@pytest.fixture
def artifacts(tmp_path):
    return ArtifactStore(tmp_path)


@pytest.fixture
def create_worker(server, artifacts):
    with RewardClient(server) as client:
        yield lambda: RolloutWorker(GENERATORS, artifacts, client)


@pytest.fixture
def task(create_worker):
    prompt, negative = create_worker()(
        EncodePromptsTask(model=MODEL, prompts=["a red circle and a blue square", ""])
    ).conditioning
    return partial(
        RolloutTask,
        model=MODEL,
        samples=[SampleSpec(conditioning=[prompt], seed=seed) for seed in (1, 2)],
        negative=negative,
        shape=ClipShape(frames=21, height=64, width=64, fps=4),
        sampler=SamplerConfig(steps=4),
        keep_latents=True,
    )


def publish_adapter(artifacts, noise_scale):
    weights = get_adapter_weights(create_lora_policy(GENERATORS(MODEL).transformer, LORA))
    perturb_weights(weights, noise_scale)
    return PublishedAdapter(adapter=artifacts.save_tensors(weights), lora=LORA)


def test_worker_describes_its_server(create_worker, shapes):
    assert create_worker()(DescribeServerTask()) == DescribeServerResult(
        fingerprint=shapes.fingerprint,
        terms=shapes.terms.fingerprint,
        calibrated=True,
        term_names=tuple(shapes.terms.names),
    )


@pytest.mark.slow
def test_result_depends_only_on_the_task(create_worker, task, artifacts):
    tasks = [
        task(policy=policy)
        for policy in (publish_adapter(artifacts, 0.002), None, publish_adapter(artifacts, 0.004))
    ]
    worker = create_worker()
    results = [worker(each) for each in tasks * 2]
    assert (
        results
        == [create_worker()(RolloutTask.model_validate_json(each.model_dump_json())) for each in tasks] * 2
    )
    assert len({item.latents for result in results for item in result.items}) == 6


def test_next_task_is_sampled_during_scoring_with_identical_results(create_worker, task, monkeypatch):
    tasks = [task(policy=None, keep_videos=True, sampler=SamplerConfig(steps=steps)) for steps in (2, 3)]
    expected = list(map(create_worker(), tasks))
    worker, score, all_sampled = create_worker(), RewardClient.score, threading.Event()

    def start_task(each):
        future = worker.start_task(each)
        if each is tasks[-1]:
            all_sampled.set()
        return future

    def score_after_sampling(*arguments, **options):
        assert all_sampled.wait(60)
        return score(*arguments, **options)

    monkeypatch.setattr(RewardClient, "score", score_after_sampling)
    assert [future.result() for future in LocalExchange(start_task).submit(tasks)] == expected


def test_latents_video_and_score_are_consistent(create_worker, task, artifacts, shapes):
    for item in create_worker()(task(policy=None, keep_videos=True)).items:
        frames = np.stack([frame.pixels for frame in open_video(artifacts.get_path(item.video))])
        decoded = GENERATORS(MODEL).decode(artifacts.load_tensors(item.latents)["latents"][None])[0]
        assert np.abs(frames - decoded.numpy().astype(int)).max() <= 1
        assert shapes.score(frames, 4, embeddings=True, paths=True) == item.score


def test_non_finite_policy_raises(create_worker, task, artifacts):
    with pytest.raises(DynscError, match="not finite"):
        create_worker()(task(policy=publish_adapter(artifacts, float("nan"))))


def test_mismatched_base_weights_are_rejected(create_worker, task):
    with pytest.raises(DynscError, match=r"fingerprint [0-9a-f]{64}; expected the trainer's, 0{64}"):
        create_worker()(task(policy=None, weights="0" * 64))
