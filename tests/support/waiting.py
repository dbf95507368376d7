"""Locating programs and free ports, and polling for conditions."""

import os
import shutil
import socket
import time

import pytest

TIMEOUT_SECONDS = 240


def require_program(name):
    """Return the program's path. If it is missing, skip the test, or fail if DYNSC_REQUIRE_SERVICES=1."""
    path = shutil.which(name)
    if path is None:
        if os.environ.get("DYNSC_REQUIRE_SERVICES") == "1":
            pytest.fail(f"{name} is not on PATH, and DYNSC_REQUIRE_SERVICES=1 allows no skip")
        pytest.skip(f"needs {name} on PATH")
    return path


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, pause=0.02):
    """Wait for a true value, and return it."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition is still false after TIMEOUT_SECONDS"
        time.sleep(pause)
    return value
