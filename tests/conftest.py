import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from dynsc import Scorer
from dynsc.utils.terminal import configure_logging
from dynsc_reward_server.app import create_app
from dynsc_reward_server.http_server import serve_in_background
from tests.support.pipelines import get_tiny_model_directory

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
configure_logging()


def pytest_itemcollected(item):
    """These fixtures read real clips or train a segmenter."""
    if {"clips", "yolo"} & set(item.fixturenames):
        item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("DYNSC_TOKEN", raising=False)


@pytest.fixture(scope="session")
def shapes():
    return Scorer("shapes")


@pytest.fixture(scope="session")
def server(shapes):
    with serve_in_background(create_app(shapes)) as url:
        yield url


@pytest.fixture(scope="session")
def tiny_wan():
    return get_tiny_model_directory("wan")


@pytest.fixture(scope="session")
def clips():
    if not os.environ.get("DYNSC_TEST_CLIPS"):
        pytest.skip("set DYNSC_TEST_CLIPS to the directory of real clips")
    return Path(os.environ["DYNSC_TEST_CLIPS"])
