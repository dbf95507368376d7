"""The paths of the files in a run directory."""

from pathlib import Path


class StageDirectory:
    """The checkpoints and results of one stage."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.result = root / "stage.json"
        self.checkpoints = root / "checkpoints"
        self.adapter = root / "adapter" / "pytorch_lora_weights.safetensors"
        self.model = root / "model"
        self.footage = root / "footage.json"
        self.cache = root / "cache"
        self.previews = root / "samples" / "previews"
        self.no_subject_samples = root / "samples" / "no_subjects"
        self.base_samples = root / "samples" / "base"
        self.best_samples = root / "samples" / "best"
        self.sample_scores = root / "samples" / "scores.jsonl"
        self.baseline = root / "samples" / "baseline.json"
        self.side_by_side = root / "samples" / "side_by_side.mp4"


class RunLayout(StageDirectory):
    """The files of a whole run. Its root is also the directory of the last stage."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.config = root / "config.yaml"
        self.manifest = root / "run.json"
        self.metrics = root / "metrics.jsonl"
        self.summary = root / "summary.json"
        self.status = root / "status.json"
        self.lock = root / ".lock"
        self.artifacts = root / "artifacts"
        self.scans = root / "scans"

    def get_stage_directory(self, name: str, *, last: bool) -> StageDirectory:
        return StageDirectory(self.root if last else self.root / "stages" / name)

    def exists(self) -> bool:
        """Return whether a run has been created here."""
        return self.config.exists() and self.manifest.exists()
