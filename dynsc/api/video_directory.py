"""The output directory of `generate_videos`: file names, seeds, and the record that allows resuming."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from dynsc.config.model import ModelConfig
from dynsc.errors import DynscError
from dynsc.generators.shift import read_default_shift
from dynsc.prompts import Prompt
from dynsc.runs.migrations import add_generation_defaults
from dynsc.utils.files import TEMPORARY_PREFIX, is_replaceable, remove_path, require_replaceable, write_text
from dynsc.utils.schema import flatten_mapping

MAX_STEM_BYTES = 240
"""File systems allow 255 bytes, which must also hold the index and the suffix."""
FORMAT = 1
LOCK_NAME = ".generate.lock"
RECORD_SIGNATURE = rb'\{\s*"format": \d+,\s*"model": \{\s*"path": .*?"dtype": .*?"negative_prompt": '
LISTING_SIGNATURE = rb'\{"video": "videos/.*?\.mp4", "prompt": '
VBENCH_SIGNATURE = rb'\{\s*".*?-0\.mp4": '
TEMPORARY_NAME = re.compile(rf"{re.escape(TEMPORARY_PREFIX)}[0-9a-f]{{32}}\.(mp4|jsonl?)")


class VideoRequest(NamedTuple):
    name: str
    prompt: Prompt
    seed: int


def plan_videos(prompts: Sequence[Prompt], count: int, seed: int, vbench: bool) -> list[VideoRequest]:
    """Return `count` requests per prompt, with consecutive seeds. VBench's names count each text's videos."""
    requests: list[VideoRequest] = []
    stem_counts: Counter[str] = Counter()
    for index, prompt in enumerate(prompt for prompt in prompts for _ in range(count)):
        stem = sanitize_stem(prompt.text)
        requests.append(
            VideoRequest(
                f"{stem}-{stem_counts[stem]}.mp4" if vbench else f"{index:04d}.mp4", prompt, seed + index
            )
        )
        stem_counts[stem] += 1
    return requests


def sanitize_stem(text: str) -> str:
    """Return `text` if it is a valid name for a non-hidden file, or else a similar name with a hash."""
    stem = "".join(each if each.isprintable() and each not in '/\\:*?"<>|' else "_" for each in text)
    stem = stem.lstrip(".-")
    if stem == text and len(stem.encode()) <= MAX_STEM_BYTES:
        return stem
    digest = hashlib.sha256(ascii(text).encode()).hexdigest()[:12]
    return f"{stem.encode()[: MAX_STEM_BYTES - 13].decode(errors='ignore')}_{digest}"


class VideoDirectory:
    def __init__(self, root: Path) -> None:
        self.root = root
        # A separate directory, because VBench takes the videos' suffix from the first entry it lists.
        self.videos = root / "videos"
        self.listing = root / "videos.jsonl"
        self.vbench_prompts = root / "vbench_prompts.json"
        self.encodings = root / ".dynsc-encodings"
        self._record = root / "generation.json"

    @contextmanager
    def acquire_lock(
        self, settings: dict[str, Any], requests: Sequence[VideoRequest], vbench: bool
    ) -> Iterator[list[VideoRequest]]:
        """Lock the directory, and yield the missing videos' requests. Existing ones must be of this job."""
        self._require_own_directory()
        lock = FileLock(self.root / LOCK_NAME, blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise DynscError(f"another dynsc generate is writing to {self.root}") from None
        try:
            self._write_index_files(settings, requests, vbench)
            self._remove_temporary_files()
            yield [request for request in requests if not (self.videos / request.name).exists()]
        finally:
            remove_path(self.encodings)
            lock.release()

    def _require_own_directory(self) -> None:
        if self._record.is_file() and self._record.stat().st_size:
            is_own = is_replaceable(self._record, RECORD_SIGNATURE)
        else:
            names = (path.name for path in self.root.glob("*"))
            is_own = all(name == LOCK_NAME or TEMPORARY_NAME.fullmatch(name) for name in names)
        if not is_own or self.root.is_file():
            raise DynscError(f"{self.root} holds other files; choose a new or empty directory")

    def _write_index_files(
        self, settings: dict[str, Any], requests: Sequence[VideoRequest], vbench: bool
    ) -> None:
        record = {"format": FORMAT} | settings
        listing = "".join(json.dumps(self._create_listing_row(request)) + "\n" for request in requests)
        require_replaceable(self.listing, LISTING_SIGNATURE)
        if vbench:
            require_replaceable(self.vbench_prompts, VBENCH_SIGNATURE)
        if any(self.videos.glob("[!.]*")):
            self._require_same_job(record, listing)
        write_text(self._record, json.dumps(record, indent=2))
        self.videos.mkdir(exist_ok=True)
        if (self.root / "VIDEOS").exists() and len({request.name.casefold() for request in requests}) < len(
            requests
        ):
            raise DynscError(
                f"some prompts differ only in letter case, which the disk of {self.root} ignores"
            )
        write_text(self.listing, listing)
        if vbench:
            write_text(
                self.vbench_prompts, json.dumps({each.name: each.prompt.text for each in requests}, indent=2)
            )

    def _remove_temporary_files(self) -> None:
        """Remove what a killed process left. Subdirectories may belong to other processes."""
        remove_path(self.encodings)
        for path in (*self.root.iterdir(), *self.videos.iterdir()):
            if TEMPORARY_NAME.fullmatch(path.name):
                remove_path(path)

    def _create_listing_row(self, request: VideoRequest) -> dict[str, Any]:
        image = {"image": str(request.prompt.image.resolve())} if request.prompt.image else {}
        return {
            "video": f"{self.videos.name}/{request.name}",
            "prompt": request.prompt.text,
            "seed": request.seed,
        } | image

    def _require_same_job(self, record: dict[str, Any], listing: str) -> None:
        try:
            stored = json.loads(self._record.read_bytes())
        except ValueError as error:
            raise DynscError(f"{self._record} is not valid JSON: {error}") from error
        expected, shift = (
            _flatten_record(record),
            read_default_shift(ModelConfig.model_validate(record["model"])),
        )
        actual = add_generation_defaults(_flatten_record(stored), record["weights"], shift)
        changed = sorted({key.partition(".")[0] for key in expected if actual.get(key) != expected[key]})
        if not listing.startswith(self.listing.read_text(encoding="utf-8")):
            changed.append("prompts, seeds or names")
        if changed:
            raise DynscError(
                f"the videos in {self.root} differ in their {', '.join(changed)}; choose another directory"
            )


def _flatten_record(record: dict[str, Any]) -> dict[str, Any]:
    """Flatten the keys, and resolve the model's path so that its relative and absolute forms are equal."""
    values = dict(flatten_mapping(record, "."))
    path = Path(values["model.path"]).expanduser()
    return values | {"model.path": str(path.resolve())} if path.exists() else values
