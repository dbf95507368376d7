"""The content-addressed directory that the trainer and the workers share."""

import hashlib
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from safetensors.torch import load_file, save
from torch import Tensor

from dynsc.utils.files import write_atomically
from dynsc.video.clip import Video
from dynsc.video.encode import write_video


class ArtifactStore:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def get_path(self, name: str) -> Path:
        return self._directory / name

    def save_tensors(self, tensors: Mapping[str, Tensor]) -> str:
        content = save({key: value.detach().cpu().contiguous() for key, value in tensors.items()})
        name = f"{hashlib.sha256(content).hexdigest()}.safetensors"
        with write_atomically(self.get_path(name)) as temporary_path:
            temporary_path.write_bytes(content)
        return name

    def load_tensors(self, *names: str) -> dict[str, Tensor]:
        """Merge the tensors of the artifacts `names`. Later artifacts override earlier ones."""
        return {key: tensor for name in names for key, tensor in load_file(self.get_path(name)).items()}

    def save_video(self, video: Video) -> str:
        digest = hashlib.sha256(f"{video.frames.shape} {video.fps}".encode())
        digest.update(video.frames.tobytes())
        name = f"{digest.hexdigest()}.mp4"
        write_video(self.get_path(name), video.frames, video.fps, lossless=True)
        return name

    def copy_artifact(self, name: str, destination: Path) -> None:
        with write_atomically(destination) as temporary_path:
            shutil.copyfile(self.get_path(name), temporary_path)

    def delete_all_except(self, names: Collection[str]) -> None:
        for path in self._directory.glob("*"):
            if path.name not in names:
                path.unlink(missing_ok=True)
