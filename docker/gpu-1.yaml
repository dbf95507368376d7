# One GPU. The three roles take turns in one process, and share the frozen base.
name: dynsc

services:
  trainer:
    extends: {file: common.yaml, service: gpu-trainer}
    command: dynsc train "${RECIPE:-demo}" ${OVERRIDES:-} --out "/runs/${RUN:-demo}" --device ${DEVICE:-cuda:0}

volumes:
  runs:
  models:
  locks:
