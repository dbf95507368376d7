"""`metrics.jsonl`, which has one JSON row per update."""

import json
from pathlib import Path
from typing import Any


def append_log_row(path: Path, row: dict[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(row) + "\n")


def truncate_log(path: Path, last_update: int) -> None:
    """Remove the rows after `last_update`, and an incomplete last line."""
    with path.open("ab+") as file:
        file.seek(0)
        kept_bytes = 0
        for line in file:
            if not line.endswith(b"\n") or json.loads(line)["update"] > last_update:
                break
            kept_bytes += len(line)
        file.truncate(kept_bytes)
