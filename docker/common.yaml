# What the layouts share. They extend these services; this file is not run by itself.
services:
  role:
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        EXTRAS: ${EXTRAS:-deepspeed,clip}
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    environment:
      HF_HOME: /models
      HF_TOKEN:
      DYNSC_DEVICE_LOCKS: /locks
      OMP_NUM_THREADS: ${THREADS:-2}
      PYTHONUNBUFFERED: "1"
    volumes:
      - models:/models
      - locks:/locks
      - ${INPUTS:-./inputs}:/inputs:ro

  trainer:
    extends: role
    volumes:
      - runs:/runs
      # The shipped recipes read footage from data/, relative to the working directory.
      - ${FOOTAGE:-${INPUTS:-./inputs}/data}:/inputs/data:ro
    shm_size: 8gb # NCCL's buffers
    # A finished run exits with 0 and stays down. Any other exit resumes from the last checkpoint.
    restart: on-failure:5
    healthcheck:
      # Something in the run directory, other than a heartbeat, has changed in the last two hours.
      test: [CMD-SHELL, 'find "/runs/${RUN:-demo}" -mindepth 1 -maxdepth 2 ! -name status.json ! -name ".*" -mmin -120 | grep -q .']
      interval: 30s
      start_period: 1h

  gpu-trainer:
    extends: trainer
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
