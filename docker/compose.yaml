# Every role in a container of its own, on the CPU. By default it runs the demo.
name: dynsc

x-redis: &redis
  DYNSC_REDIS: redis://redis:6379
  DYNSC_REDIS_PASSWORD: &password ${DYNSC_REDIS_PASSWORD:?set it in docker/.env}
x-token: &token
  DYNSC_TOKEN: ${DYNSC_TOKEN:?set it in docker/.env}

services:
  redis:
    image: redis:8-alpine
    user: redis
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # It stores nothing: after a restart the trainer resubmits its unfinished tasks.
    command: [redis-server, --bind, 0.0.0.0, --port, "6379", --save, "", --requirepass, *password]
    environment:
      REDISCLI_AUTH: *password
    restart: unless-stopped
    healthcheck:
      test: [CMD, redis-cli, -e, -h, 127.0.0.1, -p, "6379", ping]
      interval: 5s

  reward:
    extends: {file: common.yaml, service: role}
    command: dynsc serve --recipe "${RECIPE:-demo}" ${OVERRIDES:-} --host 0.0.0.0 --port 8000 --device cpu
    environment: *token
    ports: ["127.0.0.1::8000"]
    restart: unless-stopped
    stop_grace_period: 1m
    deploy:
      replicas: ${REWARD_REPLICAS:-1}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/health')"]
      interval: 10s
      start_period: 30m

  worker:
    extends: {file: common.yaml, service: role}
    command: dynsc worker "/runs/${RUN:-demo}" --metrics-host 0.0.0.0 --metrics-port 9100 --device cpu
    environment:
      <<: [*redis, *token]
      DYNSC_SERVER: http://reward:8000
    volumes: ["runs:/runs"]
    ports: ["127.0.0.1::9100"]
    depends_on:
      redis: {condition: service_healthy}
      reward: {condition: service_healthy}
    # It exits with 0 when the run has finished.
    restart: on-failure
    deploy:
      replicas: ${WORKERS:-2}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:9100/metrics')"]
      interval: 30s
      start_period: 1m

  trainer:
    extends: {file: common.yaml, service: trainer}
    command: python -m dynsc_trainer "${RECIPE:-demo}" ${OVERRIDES:-} --out "/runs/${RUN:-demo}" --device cpu
    environment:
      <<: *redis
      DYNSC_WORKER_TIMEOUT:
    depends_on:
      redis: {condition: service_healthy}

volumes:
  runs:
  models:
  locks:
