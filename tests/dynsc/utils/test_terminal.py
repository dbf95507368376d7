import os
import subprocess
import sys

import pytest

PROGRAM = """
from dynsc.utils.terminal import configure_library_output
configure_library_output()

import io, httpx2, huggingface_hub, tqdm
from huggingface_hub.file_download import http_get

transport = httpx2.MockTransport(lambda request: httpx2.Response(200, content=bytes(1000)))
huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=transport))
http_get("http://hub.test/weights.safetensors", io.BytesIO(), expected_size=1000)
list(tqdm.tqdm(range(3), desc="Loading weights"))
"""


@pytest.mark.parametrize("is_disabled", [False, True])
def test_only_hub_downloads_show_progress_on_a_pipe(is_disabled):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "TQDM_"))}
    environment["HF_HUB_DISABLE_PROGRESS_BARS"] = str(int(is_disabled))
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM], capture_output=True, text=True, env=environment, check=True
    )
    assert ("weights.safetensors: 100%" in result.stderr) != is_disabled
    assert result.stdout == "" and "Loading weights" not in result.stderr and "\x1b" not in result.stderr
