"""Reading a model's videos or saved scores, and pairing them with those of the other models."""

import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from pydantic import ValidationError

import dynsc_configs
from dynsc.api.evaluation.records import VideoDetails, VideoRecord
from dynsc.api.evaluation.resampling import VideoInfo
from dynsc.api.video_directory import VideoDirectory, sanitize_stem
from dynsc.errors import DynscError, get_first_line, list_validation_errors
from dynsc.prompts import PROMPT_ALIASES, collapse_whitespace
from dynsc.results import Score
from dynsc.utils.tables import read_table
from dynsc.video.search import VIDEO_SUFFIXES, list_videos

SCORE_FILE_FORMAT = 1
LENGTH_DIRECTORY = re.compile(r"(\d+(?:\.\d+)?)s")
SAMPLE_INDEX = re.compile(r"-\d+$")


class PromptList:
    """The prompts of an evaluation, and their scenarios."""

    def __init__(self, name: str) -> None:
        path = dynsc_configs.resolve_path(name, "prompts")
        rows = list(read_table(path, {"prompt": PROMPT_ALIASES}, {"scenario": ("category",)}))
        self.texts = [collapse_whitespace(row.cells["prompt"]) for row in rows]
        self.scenarios = {
            text: row.cells["scenario"] or None for text, row in zip(self.texts, rows, strict=True)
        }
        self._text_by_stem = {stem: text for text in self.texts for stem in (text, sanitize_stem(text))}

    def assign_prompts(self, records: Sequence[VideoRecord], *, by_index: bool) -> None:
        """Set the prompt of each video named `PROMPT` or `PROMPT-INDEX`, or with `by_index` 0, 1, 2, ..."""
        stems = [_get_stem(record).name for record in records]
        indices = [int(stem) if stem.isdecimal() else len(self.texts) for stem in stems]
        is_indexed = by_index and 0 in indices and max(indices) < len(self.texts)
        for record, stem, index in zip(records, stems, indices, strict=True):
            named = self._text_by_stem.get(stem) or self._text_by_stem.get(SAMPLE_INDEX.sub("", stem))
            record.prompt = record.prompt or (self.texts[index] if is_indexed else named)


def read_video_set(model: str, path: Path) -> list[VideoRecord]:
    """Return a record per video in a directory, or per line of a score file."""
    if path.is_file():
        return _read_score_file(model, path)
    return [VideoRecord(model, str(video.relative_to(path)), video) for video in list_videos(path)]


def read_model_directory(model: str, directory: Path) -> list[VideoRecord]:
    """Like `read_video_set`, with the lengths of subdirectories such as `15s`, and the listed prompts."""
    lengths = {
        entry: float(match[1])
        for entry in sorted(directory.iterdir())
        if entry.is_dir() and (match := LENGTH_DIRECTORY.fullmatch(entry.name)) and float(match[1])
    }
    if not lengths:
        return _read_listed_videos(model, directory)
    if others := [video for video in list_videos(directory) if not any(map(video.is_relative_to, lengths))]:
        raise DynscError(
            f"{directory} has subdirectories for lengths, such as {next(iter(lengths)).name}, "
            f"but {others[0]} is in none of them"
        )
    return [
        replace(record, seconds=seconds)
        for entry, seconds in lengths.items()
        for record in _read_listed_videos(model, entry)
    ]


def _read_listed_videos(model: str, directory: Path) -> list[VideoRecord]:
    """The output of `generate_videos`, or its `videos` subdirectory, lists prompts and missing videos too."""
    layout = VideoDirectory(directory)
    if not layout.listing.is_file():
        layout = VideoDirectory(directory.resolve().parent)
        if layout.videos != directory.resolve() or not layout.listing.is_file():
            return read_video_set(model, directory)
    try:
        rows = map(json.loads, layout.listing.read_text(encoding="utf-8").splitlines())
        prompts = {layout.root / row["video"]: str(row["prompt"]) for row in rows}
    except (ValueError, KeyError, TypeError) as error:
        raise DynscError(
            f"{layout.listing}: expected JSON lines with the keys video and prompt ({get_first_line(error)})"
        ) from error
    has_files = any(layout.videos.glob("[!.]*"))
    paths = dict.fromkeys([*prompts, *(list_videos(layout.videos) if has_files else ())])
    return [
        VideoRecord(model, os.path.relpath(path, layout.videos), path, prompt=prompts.get(path))
        for path in paths
    ]


def _read_score_file(model: str, path: Path) -> list[VideoRecord]:
    """Read the output of `dynsc score --json`, or a file that `write_score_file` wrote."""
    records = []
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        if not line.strip():
            continue
        try:
            records.append(_parse_score_line(model, json.loads(line)))
        except (ValueError, TypeError, AttributeError) as error:
            cause = (
                list_validation_errors(error)[0]
                if isinstance(error, ValidationError)
                else get_first_line(error)
            )
            raise DynscError(
                f"{path}, line {number}: expected a score as dynsc score --json prints it ({cause})"
            ) from error
    if not records:
        raise DynscError(f"{path} has no scores")
    # `dynsc score` stores paths as they were given, so the directory that they share is removed.
    parents = [Path(record.name).parent.parts for record in records if not record.key]
    prefix_length = len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*parents, strict=False))))
    for record in records:
        record.name = record.key or str(Path(*Path(record.name).parts[prefix_length:]))
    return records


def _parse_score_line(model: str, line: dict) -> VideoRecord:
    if line.get("format", SCORE_FILE_FORMAT) != SCORE_FILE_FORMAT:
        raise ValueError(f"it has format {line['format']}, and this dynsc reads format {SCORE_FILE_FORMAT}")
    score = Score.model_validate(line)
    record = VideoRecord(model, score.video, score=score, details=VideoDetails.model_validate(line))
    record.seconds = float(line["seconds"]) if line.get("seconds") else None
    record.key, record.prompt, record.scenario = (
        str(line.get(name) or "") for name in ("name", "prompt", "scenario")
    )
    record.measures = {name: float(value) for name, value in line.get("measures", {}).items()}
    if score.status == "failed":
        record.mark_unscored("failed", score.error or "the saved score has the status failed")
    elif score.duration_seconds and score.sampled_fps:
        record.info = VideoInfo(round(score.duration_seconds * score.sampled_fps), score.sampled_fps, None)
    return record


def format_score_file(records: Sequence[VideoRecord]) -> str:
    """Return JSON lines of scores, with the fields that let the file stand for the model later."""
    lines = []
    for record in records:
        if record.problem != "missing":
            score = record.score or Score.from_error(str(record.path or record.name), str(record.error))
            fields = {name: getattr(record, name) for name in ("name", "seconds", "prompt", "scenario")}
            measures = {name: value for name, value in record.measures.items() if isinstance(value, float)}
            line = {
                "format": SCORE_FILE_FORMAT,
                **fields,
                "measures": measures,
                **record.details.model_dump(),
            }
            lines.append(json.dumps(line | score.model_dump()) + "\n")
    return "".join(lines)


def assign_keys_by_name(models: Sequence[Sequence[VideoRecord]]) -> None:
    """Pair videos by relative path. The extension counts only if two videos of a model differ in it alone."""
    ambiguous = {
        stem for records in models for stem, count in Counter(map(_get_stem, records)).items() if count > 1
    }
    for records in models:
        for record in records:
            record.key = record.name if _get_stem(record) in ambiguous else str(_get_stem(record))
        for key, count in Counter(record.key for record in records).items():
            if count > 1:
                raise DynscError(f"{records[0].model} has {count} scores for the video {key}; expected one")


def pair_records(models: Sequence[Sequence[VideoRecord]], prompts: PromptList) -> None:
    """Set the keys, prompts and scenarios of one length's records.

    If every video has a prompt, a model's Nth video of a prompt is paired with the other models' Nth.
    Otherwise videos are paired by name, and take any prompt that another model has for that name.
    """
    records = [record for records in models for record in records]
    if all(record.prompt for record in records):
        for model_records in models:
            counts: Counter[str | None] = Counter()
            for record in model_records:
                counts[record.prompt] += 1
                record.key = f"{record.prompt} #{counts[record.prompt]}"
    else:
        assign_keys_by_name(models)
        prompt_by_key: dict[str, str] = {}
        for record in records:
            if record.prompt and prompt_by_key.setdefault(record.key, record.prompt) != record.prompt:
                raise DynscError(f"the videos named {record.key} have different prompts in different models")
        for record in records:
            record.prompt = prompt_by_key.get(record.key)
    scenarios: dict[str, str] = {}
    for record in records:
        subdirectory = next(iter(Path(record.name).parent.parts), None)
        if scenario := prompts.scenarios.get(record.prompt or "") or record.scenario or subdirectory:
            scenarios.setdefault(record.cluster, scenario)
    for record in records:
        record.scenario = scenarios.get(record.cluster)


def _get_stem(record: VideoRecord) -> Path:
    name = Path(record.name)
    has_suffix = not record.path.is_dir() if record.path else name.suffix.lower() in VIDEO_SUFFIXES
    return name.with_suffix("") if has_suffix else name
