"""`Scorer`: in-process scoring of a video, from frames to tracks to metrics to the reward."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from dynsc.errors import DynscError, VideoError
from dynsc.perception.backends import load_detector, load_embedder
from dynsc.perception.backends.batching import (
    BatchExecutor,
    SharedDetector,
    SharedEmbedder,
    SharedPatchEmbedder,
    resolve_batch_frames,
)
from dynsc.perception.backends.protocol import PatchEmbedder
from dynsc.perception.detection.frame_sampling import SampledFrames
from dynsc.perception.detection.observations import detect_and_embed
from dynsc.perception.events.patch_matching import match_patches
from dynsc.perception.presets import Preset, find_preset
from dynsc.perception.tracking.tracker import Tracking, build_tracking
from dynsc.results import Score
from dynsc.rewards.registry import Function, RewardContext, RewardRegistry, TermInput
from dynsc.rewards.tracking_score import ScoredVideo, score_tracking
from dynsc.rewards.weights import DEFAULT_TERMS, Terms
from dynsc.video.clip import Frame
from dynsc.video.sources import VideoLike, check_prompt_count, get_video_name, open_video, split_batch

BATCH_THREADS = 8
"""The number of videos that `score_batch` scores concurrently, if they share the networks' batches."""


class Scorer:
    """Holds a preset's models. It is thread-safe, and a video's score does not depend on other videos."""

    def __init__(
        self,
        preset: str | Preset = "detr",
        device: str = "auto",
        *,
        clip: str | None = None,
        functions: Mapping[str, str | Function] | None = None,
        videoalign: str | None = None,
        batch: int | None = None,
    ) -> None:
        """Load the models.

        Args:
            preset: A built-in preset's name, a preset file, or a `Preset`.
            clip: An open_clip model, as ARCHITECTURE/WEIGHTS. It adds the term `prompt_match`.
            functions: Custom terms by name: callables, `FILE.py:FUNCTION` or `MODULE:FUNCTION`.
            videoalign: The directory of a VideoAlign checkpoint. It adds the `videoalign` terms.
            batch: The number of frames in a batch that concurrent videos share. 0 disables sharing.
        """
        self.preset = preset = find_preset(preset) if isinstance(preset, str) else preset
        self.terms = RewardRegistry(RewardContext(preset, device, clip, functions or {}, videoalign))
        self._detector = load_detector(preset.detector, preset.frame_pixels, preset.min_confidence, device)
        known_classes = sorted({label.lower() for label in self._detector.labels} - {"n/a"})
        for name in set(preset.classes).difference(known_classes):
            raise DynscError(f"the detector has no class '{name}'; it knows {', '.join(known_classes)}")
        self._embedder = load_embedder(preset.embedder, preset.crop_side, device)
        self._patch_embedder: PatchEmbedder | None = None
        if preset.patch_count:
            if not isinstance(self._embedder, PatchEmbedder):
                raise DynscError(
                    f"gradual events need a DINO transformer's patches, and '{preset.embedder}' has none"
                )
            self._patch_embedder = SharedPatchEmbedder(self._embedder)
        self.fingerprint = self.get_fingerprint(preset)
        self.executors: dict[str, BatchExecutor] = {}
        """Of the neural models. `blobs` and `outline` are stateless, and run on the caller's thread."""
        if preset.has_neural_detector:
            self._detector = detector = SharedDetector(self._detector, resolve_batch_frames(batch, device))
            self.executors["detector"] = detector.executor
        if preset.embedder != "outline":
            self._embedder = embedder = SharedEmbedder(self._embedder, resolve_batch_frames(batch, device))
            self.executors["embedder"] = embedder.executor

    def get_fingerprint(self, preset: Preset) -> str:
        """Return the fingerprint of the scores that this scorer's models give under `preset`."""
        return preset.get_score_fingerprint(self._detector.identity, self._embedder.identity)

    def score(
        self,
        video: VideoLike,
        fps: float | None = None,
        *,
        embeddings: bool = False,
        paths: bool = False,
        prompt: str | None = None,
        terms: Terms = DEFAULT_TERMS,
    ) -> Score:
        """Score one video.

        Args:
            video: A path, a `Video`, or frames in memory: an array, a tensor or a list of images.
            fps: The frame rate of a video that does not store one.
            embeddings: Add `Score.appearance`, the vector that diversity is measured on.
            paths: Add `Score.paths`, the tracks' boxes.
            terms: The reward's terms and their weights, as a mapping or as in "dynsc,motion=0.5".

        Returns:
            The score. An unreadable video has the status `failed` and no reward.

        Raises:
            DynscError: An argument is invalid, such as frames without `fps`.
        """
        name = get_video_name(video)
        try:
            return self.score_frames(
                open_video(video, fps), name, embeddings=embeddings, paths=paths, prompt=prompt, terms=terms
            ).score
        except VideoError as error:
            return Score.from_error(name, str(error), self.fingerprint)

    def score_batch(
        self,
        videos: Iterable[VideoLike],
        fps: float | None = None,
        *,
        embeddings: bool = False,
        paths: bool = False,
        prompts: Sequence[str | None] | None = None,
        terms: Terms = DEFAULT_TERMS,
    ) -> list[Score]:
        """Score a list of videos, or an array or tensor with a batch axis, in order. See `score`."""
        videos = split_batch(videos)
        check_prompt_count(prompts, len(videos))

        def score_video(video: VideoLike, prompt: str | None) -> Score:
            return self.score(video, fps, embeddings=embeddings, paths=paths, prompt=prompt, terms=terms)

        shares_batches = any(executor.batch_size for executor in self.executors.values())
        with ThreadPoolExecutor(BATCH_THREADS if shares_batches else 1) as pool:
            return list(pool.map(score_video, videos, prompts or [None] * len(videos)))

    def score_frames(
        self,
        video: Iterable[Frame],
        name: str,
        *,
        embeddings: bool = False,
        paths: bool = False,
        prompt: str | None = None,
        terms: Terms = DEFAULT_TERMS,
    ) -> ScoredVideo:
        """Like `score`, for re-iterable frames. Also return the trajectories, and raise `VideoError`."""
        weights = self.terms.select_terms(terms, prompted=prompt is not None)
        frames = SampledFrames(video, self.preset.frame_pixels)
        if embeddings or paths or self.terms.needs_tracking(weights):
            tracking = self.track_subjects(frames)
            result = score_tracking(tracking, self.preset, self.fingerprint, name, embeddings=embeddings)
        else:
            result = ScoredVideo(Score(video=name, status="scored", preset=self.fingerprint), [], 0.0)
        sample = TermInput(video, frames, prompt, result.score)
        rewards = {term: self.terms.compute_reward(term, sample) for term in weights}
        fields = {
            "reward": sum(weights[term] * value for term, value in rewards.items()),
            "rewards": rewards,
            "paths": {each.id: each.path for each in result.trajectories} if paths else None,
        }
        return replace(result, score=result.score.model_copy(update=fields))

    def track_subjects(self, frames: SampledFrames) -> Tracking:
        """Run the part of scoring that needs the detector and the embedder."""
        observations = detect_and_embed(iter(frames), self._detector, self._embedder, self.preset)
        embedder = self._patch_embedder
        patches = match_patches(frames, embedder, self.preset.patch_count) if embedder else None
        return build_tracking(observations, patches, self.preset, frames, self._embedder)
