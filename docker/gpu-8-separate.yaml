# Eight GPUs, split among the roles: four train, three sample the next update meanwhile, and one scores.
# Every container sees all the GPUs, so that cuda:4 is the same GPU in each.
name: dynsc

x-gpus: &gpus
  resources:
    reservations:
      devices:
        - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  redis:
    extends: {file: compose.yaml, service: redis}

  reward:
    extends: {file: compose.yaml, service: reward}
    command: >-
      dynsc serve --recipe "${RECIPE:-demo}" ${OVERRIDES:-} --host 0.0.0.0 --port 8000
      --device "${REWARD_DEVICES:-cuda:7}"
    deploy: *gpus

  worker:
    extends: {file: compose.yaml, service: worker}
    command: >-
      dynsc worker "/runs/${RUN:-demo}" --metrics-host 0.0.0.0 --metrics-port 9100
      --device "${WORKER_DEVICES:-cuda:4,cuda:5,cuda:6}"
    deploy:
      <<: *gpus
      replicas: ${WORKERS:-3}

  trainer:
    extends: {file: compose.yaml, service: trainer}
    command: >-
      torchrun --standalone --nproc-per-node ${RANKS:-4} -m dynsc_trainer
      "${RECIPE:-demo}" ${LAGS-stages.nft.lag=1} ${OVERRIDES:-} --out "/runs/${RUN:-demo}"
      --device "${TRAINER_DEVICES:-cuda:0,cuda:1,cuda:2,cuda:3}"
    deploy: *gpus

volumes:
  runs:
  models:
  locks:
