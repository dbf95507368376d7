"""`evaluate_models`: generate, score and tabulate several models on the same prompts."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dynsc.api.arguments import MAX_SEED, ProgressFactory, require_integer, require_positive
from dynsc.api.evaluation.cache import ResultCache
from dynsc.api.evaluation.measurement import hash_videos, probe_videos, require_same_preset, score_records
from dynsc.api.evaluation.model_sources import ModelSource, parse_models
from dynsc.api.evaluation.records import VideoRecord, format_names
from dynsc.api.evaluation.resampling import CommonFormat, select_common_format
from dynsc.api.evaluation.results import (
    Evaluation,
    EvaluationResult,
    LengthSection,
    TableColumn,
    UnscoredVideo,
)
from dynsc.api.evaluation.statistics import SCORE_COLUMNS, build_rows, compare_pairs
from dynsc.api.evaluation.tables import write_tables
from dynsc.api.evaluation.video_sets import (
    PromptList,
    format_score_file,
    pair_records,
    read_model_directory,
    read_video_set,
)
from dynsc.api.evaluation.whole_frame import WholeFrameEvaluation
from dynsc.api.evaluation.workers import DevicePool, DeviceWorker
from dynsc.api.generation_source import GenerationSource
from dynsc.api.scoring import ScorerOptions
from dynsc.api.video_directory import sanitize_stem
from dynsc.errors import DynscError
from dynsc.metrics.gain import FPS_TOLERANCE
from dynsc.perception.trajectory import REFERENCE_FPS
from dynsc.utils.files import write_text
from dynsc.utils.progress import log_progress
from dynsc.whole_frame.measures import WholeFrameModels

DEFAULT_PROMPTS = "builtin:dynsc-suite.csv"
BUILTIN_GENERATOR_PROMPTS = "builtin:shapes"
"""The prefix of the prompt files of the built-in generator, which can't render the default prompts."""
MARKER_NAME = ".dynsc-evaluation"

ModelRecords = dict[str, list[VideoRecord]]
"""The videos of one length, by model."""

logger = logging.getLogger(__name__)


def evaluate_models(
    models: str | Path | Sequence[str | Path] | Mapping[str, str | Path],
    output_directory: str | Path,
    *,
    prompt_file: str | Path | None = None,
    seconds: float | Sequence[float] | None = None,
    baseline: str | None = None,
    limit: int | None = None,
    count: int = 1,
    seed: int = 0,
    size: str | tuple[int, int] | None = None,
    fps: float | None = None,
    lossless: bool = False,
    measures: str | Sequence[str] | None = None,
    reference: str | Path | None = None,
    whole_frame_models: WholeFrameModels | None = None,
    preset: str | Path | None = None,
    detector: str | None = None,
    embedder: str | None = None,
    classes: str | Sequence[str] | None = None,
    server: str | None = None,
    device: str = "auto",
    cache_directory: str | Path | None = None,
    open_progress: ProgressFactory = log_progress,
) -> EvaluationResult:
    """Compare models by length and scenario, and write the table as CSV, JSON, Markdown and LaTeX.

    Args:
        models: `SOURCE` or `NAME=SOURCE` strings, or a mapping of names to sources. A source is a directory
            of videos, a score file, a model, a recipe, a run, or `RUN:base`, `RUN:best`, `RUN:last`, `RUN:N`.
        output_directory: A new directory. The same call again reuses its videos and scores.
        prompt_file: A txt, csv or jsonl file, optionally with a `scenario` column. By default the suite.
        seconds: The lengths to compare at. Longer videos are trimmed.
        baseline: The name of the model that differences refer to. By default, the first.
        limit: Generate only the first `limit` prompts.
        count: Generated videos per prompt.
        seed: The first generated video's seed, for every model.
        size: The size to generate at, as `(width, height)` or `832x480`. By default each model's own.
        fps: The frame rate to generate at, and that of directories of frames and `.npy` files.
        lossless: Store generated videos without compression artifacts.
        measures: The names of whole-frame measures, or `all` or `none`.
        reference: A directory of real videos. It adds FVD and the Inception Score.
        whole_frame_models: The networks of the whole-frame measures.
        preset: The scoring preset. By default that of the first run or recipe, or else `detr`.
        detector: Replaces the preset's detector.
        embedder: Replaces the preset's embedder.
        classes: The detector classes that count as subjects.
        server: The URL of a reward server, which replaces the in-process scorer.
        device: A torch device, `auto`, or a comma-separated list, which starts one process per device.
        cache_directory: A cache that evaluations can share. By default `cache` in `output_directory`.
        open_progress: Takes the number of videos of a step, and yields a progress callback.
    """
    sources, directory, lengths = parse_models(models), Path(output_directory), _parse_lengths(seconds)
    for name, value in (("limit", limit), ("count", count)):
        require_integer(name, value, 1)
    require_integer("seed", seed, 0, MAX_SEED)
    require_positive("fps", fps)
    names = [source.name for source in sources]
    if (baseline := baseline or names[0]) not in names:
        raise DynscError(f"--baseline must be one of {', '.join(names)}, not '{baseline}'")
    _require_separate_paths(
        directory, [source.path for source in sources if source.kind != "generator"], reference
    )

    generators = {source: source.open_generator() for source in sources if source.kind == "generator"}
    prompt_name = str(prompt_file or _select_default_prompts(list(generators.values())))
    prompts = PromptList(prompt_name)
    records = {source.name: _read_records(source) for source in sources if source not in generators}
    lengths = lengths or _select_default_lengths(records, list(generators.values()))
    options = ScorerOptions(preset, server, device, fps, detector, embedder, classes)
    options = _apply_recipe_preset(options, list(generators.values()))
    whole_frame = WholeFrameEvaluation(options, measures, reference, whole_frame_models)
    cache = ResultCache(Path(cache_directory) if cache_directory else directory / "cache")
    shared_arguments: dict[str, Any] = {
        "prompt_file": prompt_name,
        "limit": limit,
        "count": count,
        "seed": seed,
    }
    shared_arguments |= {"size": size, "fps": fps, "lossless": lossless}

    with (
        _lock_output_directory(directory),
        DevicePool(options, whole_frame.names, whole_frame.models, open_progress) as pool,
    ):
        jobs = _plan_generation(list(generators), lengths, directory, shared_arguments)
        if not all(job["output_directory"].exists() for job in jobs):  # fail now, not after hours of sampling
            require_same_preset(
                [each for group in records.values() for each in group], pool.get_fingerprint()
            )
            whole_frame.require_weights()
        generated_count = sum(count for _, count in pool.run_jobs(DeviceWorker.generate_videos, jobs))
        for source in generators:
            records[source.name] = read_model_directory(source.name, _get_video_directory(directory, source))

        for model_records in records.values():
            prompts.assign_prompts(model_records, by_index=prompt_file is not None)
        inputs = [each for name in names for each in records[name] if _has_any_length(each, lengths)]
        hash_videos(inputs, fps)
        probe_videos(inputs, cache, open_progress)
        groups = {length: _select_length(inputs, names, length, prompts) for length in lengths}
        formats = {length: _apply_common_format(group, length) for length, group in groups.items()}
        videos = [
            each for group in groups.values() for model_records in group.values() for each in model_records
        ]
        scored_count = score_records(videos, pool, cache, open_progress)
        measured_count = whole_frame.measure_videos(videos, formats, pool, cache, open_progress)

        columns = [*SCORE_COLUMNS, *whole_frame.columns]
        sections = [_build_section(groups[each], each, formats[each], columns, baseline) for each in lengths]
        for section in sections:
            whole_frame.add_distribution_cells(section, groups[section.seconds])
        evaluation = Evaluation(
            models={source.name: source.argument for source in sources},
            baseline=baseline,
            preset=require_same_preset(videos),
            columns=columns + whole_frame.distribution_columns,
            sections=sections,
            unscored=_list_unscored(videos),
        )
        if not any(video.score for video in videos):
            raise DynscError("no video could be scored, so there is nothing to compare")
        write_tables(evaluation, videos, directory)
        for name in names:
            text = format_score_file([video for video in videos if video.model == name])
            write_text(directory / "scores" / f"{sanitize_stem(name)}.jsonl", text)
    return EvaluationResult(evaluation, videos, directory, generated_count, scored_count, measured_count)


def _parse_lengths(seconds: float | Sequence[float] | None) -> list[float | None]:
    values = [] if seconds is None else seconds if isinstance(seconds, Sequence) else [seconds]
    for value in values:
        require_positive("seconds", value)
    return [*sorted(set(map(float, values)))]


def _require_separate_paths(directory: Path, inputs: Sequence[Path], reference: str | Path | None) -> None:
    for path in (*inputs, *([Path(reference)] if reference else [])):
        if directory.resolve().is_relative_to(path.resolve()):
            raise DynscError(f"--out {directory} is inside the input {path}; choose another directory")
        if path.resolve().is_relative_to(directory.resolve() / "scores"):
            raise DynscError(f"{path} would be replaced; choose another --out")


@contextmanager
def _lock_output_directory(directory: Path) -> Iterator[None]:
    """The marker shows that the directory's files are an earlier evaluation's, which may be replaced."""
    marker = directory / MARKER_NAME
    if not marker.is_dir() and (directory.is_file() or any(directory.glob("*"))):
        raise DynscError(f"{directory} holds other files; choose a new or empty directory")
    marker.mkdir(parents=True, exist_ok=True)
    lock = FileLock(marker / "lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise DynscError(f"another dynsc evaluate is writing to {directory}") from None
    try:
        yield
    except KeyboardInterrupt:
        logger.info("Interrupted. The same command resumes.")
        raise
    finally:
        lock.release()


def _select_default_prompts(generators: Sequence[GenerationSource]) -> str:
    own_prompts = (generator.settings.prompts or "" for generator in generators)
    return next((name for name in own_prompts if name.startswith(BUILTIN_GENERATOR_PROMPTS)), DEFAULT_PROMPTS)


def _select_default_lengths(
    records: ModelRecords, generators: Sequence[GenerationSource]
) -> list[float | None]:
    """Return the lengths that the inputs name, or else the first generator's. None is any common duration."""
    if named := {record.seconds for group in records.values() for record in group if record.seconds}:
        return [*sorted(named)]
    seconds = next((each.settings.seconds for each in generators if each.settings.seconds), None)
    if generators and seconds is None:
        raise DynscError(
            f"no shipped recipe has the model '{generators[0].settings.model.path}', so give --seconds"
        )
    return [seconds]


def _apply_recipe_preset(options: ScorerOptions, generators: Sequence[GenerationSource]) -> ScorerOptions:
    recipe = next((each.recipe for each in generators if each.recipe and each.recipe.preset), None)
    if recipe is None or options.preset or options.server:
        return options
    return replace(options, preset=recipe.preset, classes=options.classes or recipe.scorer.classes)


def _read_records(source: ModelSource) -> list[VideoRecord]:
    return (read_model_directory if source.kind == "videos" else read_video_set)(source.name, source.path)


def _get_video_directory(directory: Path, source: ModelSource) -> Path:
    return directory / "videos" / sanitize_stem(source.name)


def _plan_generation(
    sources: Sequence[ModelSource],
    lengths: Sequence[float | None],
    directory: Path,
    arguments: dict[str, Any],
) -> list[dict[str, Any]]:
    """Return the arguments of each `generate_videos` call. The longest is first, so that it fails early."""
    return [
        source.generation_arguments
        | arguments
        | {
            "seconds": seconds,
            "output_directory": _get_video_directory(directory, source) / f"{seconds:.15g}s",
        }
        for seconds in reversed(lengths)
        for source in sources
    ]


def _has_any_length(record: VideoRecord, lengths: Sequence[float | None]) -> bool:
    """A video without a nominal length is trimmed to every length."""
    return record.seconds is None or record.seconds in lengths


def _select_length(
    records: Sequence[VideoRecord], names: Sequence[str], seconds: float | None, prompts: PromptList
) -> ModelRecords:
    """Return copies of one length's records, aligned by key, with a `missing` one for each absent video."""
    models: ModelRecords = {name: [] for name in names}
    for record in records:
        if _has_any_length(record, [seconds]):
            models[record.model].append(replace(record, seconds=seconds, measures=dict(record.measures)))
    pair_records(list(models.values()), prompts)
    examples = {record.key: record for group in models.values() for record in group}
    for name, group in models.items():
        by_key = {record.key: record for record in group}
        for key in examples.keys() - by_key.keys():
            other = examples[key]
            by_key[key] = VideoRecord(name, other.name, None, seconds, other.prompt, other.scenario, key)
            by_key[key].mark_unscored("missing", f"{other.model} has this video, and {name} does not")
        models[name] = [by_key[key] for key in examples]
    return models


def _apply_common_format(models: ModelRecords, seconds: float | None) -> CommonFormat | None:
    """Set each video's resampling target, and mark the videos that can't be brought to the common format."""
    common = select_common_format(
        [[each.info for each in group if each.info] for group in models.values()], seconds
    )
    for record in (each for group in models.values() for each in group if not each.problem):
        info = record.info
        if info is None:
            record.mark_unscored("mismatched", "the saved score has no duration; score the video again")
        elif common is None or info.count_frames_at(common.fps) < common.frame_count:
            expected = common.duration_seconds if common else seconds
            record.mark_unscored(
                "too_short", f"it lasts {info.duration_seconds:.2f} s, expected {expected:.2f} s"
            )
        elif record.frames:
            record.frames = replace(record.frames, target=common.get_target(info))
        elif abs(info.duration_seconds - common.duration_seconds) * info.fps > 1.01 or not math.isclose(
            info.fps, min(common.fps, REFERENCE_FPS), rel_tol=FPS_TOLERANCE
        ):
            actual = f"{info.duration_seconds:.2f} s at {info.fps:.4g} fps"
            record.mark_unscored(
                "mismatched", f"the saved score is of {actual}, expected {common.describe_format()}"
            )
    return common


def _build_section(
    models: ModelRecords,
    seconds: float | None,
    video_format: CommonFormat | None,
    columns: Sequence[TableColumn],
    baseline: str,
) -> LengthSection:
    rows = build_rows(models, columns, baseline, None)
    scenarios = dict.fromkeys(record.scenario for record in models[baseline])
    for scenario in filter(None, scenarios if len(scenarios) > 1 else ()):
        subset = {
            name: [each for each in group if each.scenario == scenario] for name, group in models.items()
        }
        rows += build_rows(subset, columns, baseline, scenario)
    comparisons = {}
    for name, records in models.items():
        pairs = [
            pair
            for pair in zip(models[baseline], records, strict=True)
            if all(each.problem != "missing" for each in pair)
        ]
        if name != baseline and any(base.score and other.score for base, other in pairs):
            comparisons[name] = compare_pairs(pairs)
    return LengthSection(seconds=seconds, video_format=video_format, rows=rows, comparisons=comparisons)


def _list_unscored(records: Sequence[VideoRecord]) -> list[UnscoredVideo]:
    """Return the unscored videos, and log them: each failed one, and the others grouped by their problem."""
    unscored = [
        UnscoredVideo(
            model=each.model,
            seconds=each.seconds,
            name=each.name,
            problem=each.problem,
            error=str(each.error),
        )
        for each in records
        if each.problem
    ]
    grouped_names = defaultdict(list)
    for video in unscored:
        subject = video.model + (f" at {video.seconds:g} s" if video.seconds else "")
        if video.problem == "failed":
            logger.error("%s: %s: %s", subject, video.name, video.error)
        else:
            grouped_names[subject, video.problem.replace("_", " ")].append(video.name)
    for (subject, problem), names in grouped_names.items():
        logger.warning("%s: %d %s: %s", subject, len(names), problem, format_names(names))
    return unscored
