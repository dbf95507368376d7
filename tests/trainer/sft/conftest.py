import pytest

from tests.support.footage import write_footage_directory


@pytest.fixture(scope="session")
def footage(tmp_path_factory):
    """Four videos of two clips each. Copy it before changing it."""
    return write_footage_directory(tmp_path_factory.mktemp("footage"), frames=16)
