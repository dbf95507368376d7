# The dashboard, Prometheus and Grafana, beside any of the layouts:
#   docker compose -f compose.yaml -f monitoring.yaml up --build --detach
name: dynsc

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

services:
  trainer:
    environment:
      DYNSC_METRICS_HOST: 0.0.0.0
      DYNSC_METRICS_PORT: "9100"
      DYNSC_SERVER: http://reward:8000 # only watched, and only where workers join through Redis
      DYNSC_TRACK:
      WANDB_API_KEY:
      WANDB_PROJECT:

  dashboard:
    extends: {file: common.yaml, service: role}
    command: dynsc dashboard /runs --host 0.0.0.0 --port 8080
    environment:
      DYNSC_TOKEN: &token ${DYNSC_TOKEN:?set it in docker/.env}
    volumes: ["runs:/runs:ro"]
    ports: ["127.0.0.1:${DASHBOARD_PORT:-8080}:8080"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8080/health')"]
      interval: 30s
      start_period: 1m

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.16.0
    command: [--config.file=/etc/prometheus/prometheus.yaml, --storage.tsdb.path=/prometheus, --storage.tsdb.retention.time=90d]
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yaml:ro
      - ./monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    secrets: [token]
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    healthcheck:
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 30s

  grafana:
    <<: *confined
    image: grafana/grafana:13.3.1
    environment:
      GF_SECURITY_ADMIN_PASSWORD: *token
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/dynsc.json
      # Each of these would contact an external host.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
    volumes:
      - ./monitoring/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./monitoring/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    healthcheck:
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 30s
      start_period: 1m

secrets:
  token:
    environment: DYNSC_TOKEN

volumes:
  prometheus:
