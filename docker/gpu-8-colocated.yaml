# Eight GPUs. Every rank samples, scores and then trains on its own GPU.
name: dynsc

services:
  trainer:
    extends: {file: common.yaml, service: gpu-trainer}
    command: >-
      torchrun --standalone --nproc-per-node ${RANKS:-8} -m dynsc_console train
      "${RECIPE:-demo}" ${OVERRIDES:-} --out "/runs/${RUN:-demo}"

volumes:
  runs:
  models:
  locks:
