# One image for every role. PyTorch's wheel brings CUDA with it, so the host needs only NVIDIA's driver.
FROM python:3.15-slim-trixie

# torch.compile and DeepSpeed build kernels at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

# The runtime user can't write bytecode next to the packages, so it is compiled here.
ENV UV_SYSTEM_PYTHON=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
RUN pip install --no-cache-dir uv
WORKDIR /src

# Several gigabytes, in a layer that a change of our code leaves alone.
COPY constraints.txt .
RUN uv pip install --only-binary :all: --constraint constraints.txt torch torchvision

# Add yolo for that preset. It installs ultralytics, which is under the AGPL-3.0.
ARG EXTRAS=deepspeed,clip
COPY . .
RUN uv pip install --constraint constraints.txt ".[${EXTRAS}]"

# A new volume takes its owner from the directory that it is mounted on.
RUN useradd --create-home --uid 1000 dynsc \
    && mkdir /runs /models /locks /inputs \
    && chown dynsc: /runs /models /locks
USER 1000
WORKDIR /inputs
CMD ["dynsc", "--help"]
