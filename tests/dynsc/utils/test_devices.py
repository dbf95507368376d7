import pytest
import torch

from dynsc import DynscError
from dynsc.utils import devices
from dynsc.utils.device_faults import find_device_fault
from dynsc.utils.devices import claim_device, resolve_device


@pytest.fixture(params=["nvml", "device file"])
def unusable_gpu(request, monkeypatch, tmp_path):
    """With an old driver NVML counts the GPU. With a CPU build of torch, only its device file shows it."""
    if torch.cuda.is_available():
        pytest.skip("needs a machine on which CUDA is unavailable")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("DYNSC_DEVICE_LOCKS", str(tmp_path / "locks"))
    monkeypatch.setattr(devices, "DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(request.param == "nvml"))
    if request.param == "device file":
        (tmp_path / "nvidia3").touch()


def test_auto_refuses_a_gpu_that_cuda_cannot_use(unusable_gpu):
    with pytest.raises(DynscError, match=r"has an NVIDIA GPU.*--device cpu"):
        resolve_device("auto")
    with pytest.raises(DynscError, match="can't use"), claim_device("auto", "worker"):
        pass
    assert resolve_device("cpu").type == "cpu"


@pytest.mark.parametrize("visible_devices", ["", "-1"])
def test_auto_is_the_cpu_when_gpus_are_hidden(unusable_gpu, monkeypatch, visible_devices):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    assert resolve_device("auto").type == "cpu"


def test_auto_is_the_cpu_without_a_gpu(monkeypatch, tmp_path):
    (tmp_path / "nvidiactl").touch()
    monkeypatch.setattr(devices, "DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert resolve_device("auto").type == "cpu"


@pytest.mark.parametrize(
    ("error", "is_fault"),
    [
        (torch.AcceleratorError("CUDA error: device-side assert triggered"), True),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), True),
        (RuntimeError("CUDA driver error: unknown error"), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"), True),
        (RuntimeError("Triton Error [CUDA]: misaligned address"), True),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), False),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), False),
        (RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"), False),
        (DynscError("the reward server returned HTTP 503: CUDA error: unknown error"), False),
    ],
    ids=repr,
)
def test_cuda_faults_are_recognized_through_wrapping_errors(error, is_fault):
    wrapper = ValueError("decoding failed")
    wrapper.__cause__ = error
    assert [find_device_fault(each) is not None for each in (error, wrapper)] == [is_fault] * 2
