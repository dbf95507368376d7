"""Presets: a detector, an embedder, and the thresholds calibrated for that pair."""

import hashlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, PositiveFloat, ValidationError, field_validator, model_validator

import dynsc_configs
from dynsc.errors import DynscError, list_validation_errors
from dynsc.perception.events.event_model import EventModel
from dynsc.results import COSTS
from dynsc.utils.files import hash_file
from dynsc.utils.schema import StrictModel

EXACT_VERSION, ESTIMATED_VERSION = 2, 4
"""Algorithm versions, of which every fingerprint includes one: the first if the `blobs` detector runs on
every frame, otherwise the second. Increment it with any code change that changes such a preset's scores."""
PATCH_COUNT = 860
YOLO_PREFIX, OPEN_CLIP_PREFIX = "yolo:", "open_clip:"


class RewardSettings(StrictModel):
    """The scales of the reward's costs, and the floors below which its penalties apply."""

    scales: dict[str, PositiveFloat]
    """A typical value of each cost. That of `sr` is also the mean of its prior."""
    motion_floor: PositiveFloat
    sharpness_floor: PositiveFloat
    brightness_floor: PositiveFloat
    cut_cost: PositiveFloat = 2.0
    """The penalty per cut. It should exceed the reward that a cut gains by hiding a severe event."""

    @field_validator("scales")
    @classmethod
    def _require_every_cost(cls, scales: dict[str, float]) -> dict[str, float]:
        if scales.keys() != set(COSTS):
            raise ValueError(f"expected a scale for each of {', '.join(COSTS)}, got {', '.join(scales)}")
        return scales


class Preset(StrictModel):
    """The field names and their order are hashed into `fingerprint`, so they must not change."""

    format: Literal[1] = 1
    name: str
    detector: str
    embedder: str
    calibrated: bool
    """Whether the thresholds were calibrated for this detector and this embedder."""
    classes: tuple[str, ...] = ()
    """The classes that count as subjects. Empty means all of the detector's except `ignored_classes`."""
    ignored_classes: tuple[str, ...] = ()
    frame_pixels: int = Field(640 * 360, gt=0)
    """Larger frames are downscaled to this many pixels."""
    crop_side: int = Field(112, gt=0)
    detect_seconds: float = Field(0.0, ge=0)
    """The interval between keyframes. Boxes are interpolated in between; 0 detects on every frame."""
    min_confidence: float = 0.0
    """Detections below this confidence are dropped."""
    sure_confidence: float = 0.0
    """The high-confidence threshold. A subject must reach it for a total of `sure_seconds`."""
    sure_seconds: float = 0.0
    tiny: float
    """The minimum area of a tracked subject, as a fraction of the frame."""
    min_visible: float
    """The fraction of its area that an occluded or truncated subject must show to be compared."""
    same_look: float = Field(gt=0)
    """The re-identification threshold: the embedding distance within which two tracklets may be joined."""
    mutation: float = Field(gt=0)
    """The distance between adjacent pooled embeddings above which a subject has mutated."""
    abrupt: float = Field(gt=0)
    """The lower, frame-to-frame embedding distance that is an event if the pixels confirm it."""
    reference_seconds: float = Field(0.25, gt=0)
    """The duration of a track's identity reference, and of the final segment that is compared with it."""
    patch_count: int = Field(0, ge=0, le=4096)
    """The number of patches per frame that are matched over time, for `event_model`."""
    event_model: EventModel | None = None
    """Detects gradual events. It is fitted for one embedder."""
    reward: RewardSettings

    @model_validator(mode="after")
    def _require_patches(self) -> Self:
        if self.event_model and self.patch_count < 64:
            raise ValueError(f"event_model needs a patch_count of 64 or more, not {self.patch_count}")
        return self

    def is_subject_class(self, label: str) -> bool:
        return label in self.classes if self.classes else label not in self.ignored_classes

    @property
    def has_neural_detector(self) -> bool:
        """Whether the detector can miss a visible subject, so that events must be verified on the pixels."""
        return self.detector != "blobs"

    @property
    def fingerprint(self) -> str:
        """A digest of every setting, and of the content of local weights."""
        version = ESTIMATED_VERSION if self.has_neural_detector or self.detect_seconds else EXACT_VERSION
        digest = hashlib.sha256(f"{version} {self.model_dump_json()}".encode())
        for name in (self.detector, self.embedder):
            is_open_clip = name.startswith(OPEN_CLIP_PREFIX)
            weights = name.partition("/")[2] if is_open_clip else name.removeprefix(YOLO_PREFIX)
            digest.update(hash_local_weights(Path(weights)) if name not in ("blobs", "outline") else b"")
        return f"{self.name}@{digest.hexdigest()[:8]}"

    def get_score_fingerprint(self, *model_identities: str) -> str:
        """Return `fingerprint`, followed by a digest of the loaded models' weights and dtypes, if any."""
        identity = "".join(model_identities)
        return self.fingerprint + (hashlib.sha256(identity.encode()).hexdigest()[:6] if identity else "")

    def apply_overrides(
        self, detector: str | None = None, embedder: str | None = None, classes: Sequence[str] = ()
    ) -> "Preset":
        """Return a copy with other models or classes.

        Another detector or embedder clears `calibrated`. Another embedder also drops the event model.
        """
        models = {"detector": detector or self.detector, "embedder": embedder or self.embedder}
        has_same_models = models == {"detector": self.detector, "embedder": self.embedder}
        class_names = tuple(sorted({name.strip().lower() for name in classes} - {""})) or self.classes
        changes = {**models, "calibrated": self.calibrated and has_same_models, "classes": class_names}
        if models["embedder"] != self.embedder:
            changes |= {"event_model": None, "patch_count": 0}
        return self.model_copy(update=changes)


def hash_local_weights(path: Path) -> bytes:
    """Return the digests of a weights file, or of a model directory's. Empty if `path` is a hub name."""
    weight_files = [*path.glob("*.safetensors"), *path.glob("pytorch_model*.bin")]
    stats = {file: file.stat() for file in ([path] if path.is_file() else sorted(weight_files))}
    return b"".join(
        _hash_file_cached(file, (stat.st_ino, stat.st_size, stat.st_ctime_ns)) for file, stat in stats.items()
    )


@cache
def _hash_file_cached(file: Path, _cache_key: tuple[int, ...]) -> bytes:
    """Weights can be gigabytes, so a file is read again only when `_cache_key` changes."""
    return bytes.fromhex(hash_file(file))


_DETR = Preset.model_validate_json((dynsc_configs.ROOT / "presets" / "detr.json").read_bytes())
"""The output of `dynsc validate --labels DIR --fit`."""
_YOLO = _DETR.apply_overrides(detector=f"{YOLO_PREFIX}yolo11m-seg.pt").model_copy(
    update={"name": "yolo", "detect_seconds": 0.0, "min_confidence": 0.25, "sure_confidence": 0.5}
)
_SHAPES = Preset(
    name="shapes",
    detector="blobs",
    embedder="outline",
    calibrated=True,
    tiny=0.0002,
    min_visible=0.97,
    same_look=0.04,
    mutation=0.05,
    abrupt=0.05,
    reference_seconds=1.0,
    reward=RewardSettings(
        scales={"sr": 0.25, "mad": 0.01, "wfd": 0.04, "mrd": 0.02},
        motion_floor=0.02,
        sharpness_floor=0.35,
        brightness_floor=0.4,
    ),
)
PRESETS = {preset.name: preset for preset in (_DETR, _YOLO, _SHAPES)}


def find_preset(name: str) -> Preset:
    """Return a built-in preset, or read a JSON file such as `dynsc validate` writes."""
    if name in PRESETS:
        return PRESETS[name]
    if not Path(name).is_file():
        raise DynscError(f"no preset '{name}'; choose {', '.join(PRESETS)} or a preset file")
    try:
        return Preset.model_validate_json(Path(name).read_bytes())
    except ValidationError as error:
        raise DynscError(f"preset '{name}': {list_validation_errors(error)[0]}") from error


def require_preset(server: str, fingerprint: str, name: str, classes: Sequence[str] = ()) -> None:
    """Raise `DynscError` unless `fingerprint` is that of the preset `name`, restricted to `classes` if given.

    Args:
        server: Names the source of `fingerprint` in the message.
        name: A built-in preset, which without `classes` also matches its variants, or a preset file.
    """
    if not classes and name == fingerprint.partition("@")[0]:
        return
    if not fingerprint.startswith(find_preset(name).apply_overrides(classes=classes).fingerprint):
        restriction = f" on the classes {', '.join(classes)}" if classes else ""
        raise DynscError(f"{server} scores with {fingerprint}, not with {name}{restriction}")
