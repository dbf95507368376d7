"""Time and memory of `dynsc evaluate`, and the load time of its report, on generated shape videos.

python -m benchmarks.evaluation VIDEO_DIRECTORY [VIDEO_COUNT ...]

VIDEO_DIRECTORY has the subdirectories `base` and `best`, as a demo run's `samples` does.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright


def measure_command(*arguments: object) -> str:
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "dynsc_console", *map(str, arguments)], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    seconds, cpu_seconds = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return f"{seconds:.1f} s, {cpu_seconds:.1f} CPU-s, {usage.ru_maxrss / 1024:.0f} MiB"


def measure_report(path: Path) -> str:
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(path.as_uri(), wait_until="commit")
        page.locator("video").first.wait_for(state="attached")
        milliseconds = page.evaluate(
            """async () => {
                while (document.querySelector("video").readyState < 2)
                    await new Promise(done => setTimeout(done, 10));
                return performance.now();
            }"""
        )
    return f"{path.stat().st_size / 1e6:.1f} MB, first video frame after {milliseconds / 1000:.1f} s"


def main() -> None:
    source, *counts = sys.argv[1:]
    for count in map(int, counts or ("100", "1000")):
        with tempfile.TemporaryDirectory() as name:
            models = [Path(name, model) for model in ("base", "best")]
            for model in models:
                model.mkdir()
                paths = sorted(Path(source, model.name).glob("*.mp4"))[: count // 2]
                assert len(paths) == count // 2
                for path in paths:
                    shutil.copy(path, model)
            arguments = ("evaluate", *models, "--preset", "shapes", "--out", Path(name, "output"))
            for call in ("first", "second"):
                print(f"{count} videos, {call} call: {measure_command(*arguments)}", flush=True)
            print(
                f"{count} videos, report: {measure_report(Path(name, 'output', 'report.html'))}", flush=True
            )


if __name__ == "__main__":
    main()
