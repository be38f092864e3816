# Redis, the buffer, and an inference service on the CPU. docs/deployment.md lists the variables.
name: rolloutd

# A key with no value is passed on from the shell, if it is set there.
x-proxies: &proxies
  {http_proxy: null, https_proxy: null, no_proxy: null, HTTP_PROXY: null, HTTPS_PROXY: null, NO_PROXY: null}

x-build: &build
  context: .
  dockerfile: deploy/Dockerfile
  args:
    <<: *proxies
    BASE: &base ${BASE_IMAGE:-python:3.11-slim-bookworm}
    PIP_INDEX_URL: null
    TORCH_INDEX: null

x-environment: &environment
  <<: *proxies # For model downloads and outside judges. The services never use one among themselves.
  HF_ENDPOINT: null
  HF_TOKEN: null
  ROLLOUTD_TOKEN: ${ROLLOUTD_TOKEN:-}
  ROLLOUTD_READ_TOKEN: ${ROLLOUTD_READ_TOKEN:-}
  ROLLOUTD_STATE_DIR: /state
  # The ports are published on loopback only. A token, if there is one, is still required.
  ROLLOUTD_BUFFER__ALLOW_ANONYMOUS: "true"

x-service: &service
  # safetensors files can be read only by their owner, so this must be the trainer's user.
  user: &user ${RUN_AS:-1000:1000}
  init: true
  restart: unless-stopped
  stop_grace_period: 30s
  volumes:
    - ${CONFIG_DIR:-./services/rolloutd/demo}:/config:ro
    - models:/models
    - state:/state
    - cache:/cache
    # At the same path as on the host, so that the trainer's paths work as they are.
    - ${WEIGHTS_DIR:-${PWD}/weights}:${WEIGHTS_DIR:-${PWD}/weights}:ro

x-health: &health
  interval: 3s
  timeout: 5s
  retries: 5
  start_period: 30m # The first start downloads the model.

services:
  # Gives the volumes to RUN_AS, who may have changed since the last start. The weights folder is
  # the host's, and changes hands only if Docker has just made it: empty, and owned by root.
  volumes:
    image: *base
    user: "0:0"
    network_mode: none
    environment: {OWNER: *user}
    command:
      - sh
      - -c
      - chown -R "$$OWNER" /models /state /cache && find /weights -maxdepth 0 -empty -user 0 -exec chown "$$OWNER" {} +
    volumes:
      - models:/models
      - state:/state
      - cache:/cache
      - ${WEIGHTS_DIR:-${PWD}/weights}:/weights

  redis:
    image: ${REDIS_IMAGE:-redis:7.4-alpine}
    # Only the official image has protected mode off already. The port is not published.
    command: [redis-server, --dir, /data, --protected-mode, "no", --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction, --save, ""]
    restart: unless-stopped
    volumes:
      - redis:/data
    healthcheck:
      <<: *health
      test: [CMD-SHELL, redis-cli ping | grep PONG]

  buffer:
    <<: *service
    build: {<<: *build, target: buffer}
    command: [buffer, "/config/${CONFIG_FILE:-run.yaml}"]
    environment:
      <<: *environment
      ROLLOUTD_REDIS_URL: redis://redis:6379
      ROLLOUTD_BUFFER__HOST: 0.0.0.0
      ROLLOUTD_BUFFER__GRPC_PORT: "50051"
      ROLLOUTD_BUFFER__HTTP_PORT: "8000"
    ports:
      - 127.0.0.1:${GRPC_PORT:-50051}:50051
      - 127.0.0.1:${HTTP_PORT:-8000}:8000
    depends_on:
      redis: {condition: service_healthy}
      volumes: {condition: service_completed_successfully}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as u; u.build_opener(u.ProxyHandler({})).open('http://127.0.0.1:8000/readyz')"]

  inference:
    <<: *service
    build: {<<: *build, target: cpu}
    command: [inference, "/config/${CONFIG_FILE:-run.yaml}"]
    environment:
      <<: *environment
      ROLLOUTD_INFERENCE__BUFFER_ADDRESS: buffer:50051
      ROLLOUTD_INFERENCE__HOST: 0.0.0.0
      ROLLOUTD_INFERENCE__HTTP_PORT: "8001"
    depends_on:
      buffer: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as u; u.build_opener(u.ProxyHandler({})).open('http://127.0.0.1:8001/readyz')"]

  prometheus:
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    profiles: [monitoring]
    restart: unless-stopped
    environment:
      TOKEN: ${ROLLOUTD_READ_TOKEN:-${ROLLOUTD_TOKEN:-none}}
    # Prometheus reads a token only from a file.
    entrypoint:
      - sh
      - -c
      - printenv TOKEN >/tmp/token && exec prometheus --config.file=/etc/prometheus/prometheus.yml --storage.tsdb.path=/prometheus
    volumes:
      - ./deploy/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    ports:
      - 127.0.0.1:9090:9090

  grafana:
    image: ${GRAFANA_IMAGE:-grafana/grafana:12.1.0}
    profiles: [monitoring]
    restart: unless-stopped
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/rolloutd.json
    volumes:
      - ./deploy/monitoring/grafana/datasource.yml:/etc/grafana/provisioning/datasources/rolloutd.yml:ro
      - ./deploy/monitoring/grafana/provider.yml:/etc/grafana/provisioning/dashboards/rolloutd.yml:ro
      - ./deploy/monitoring/grafana/dashboard.json:/etc/grafana/dashboards/rolloutd.json:ro
    ports:
      - 127.0.0.1:3000:3000
    depends_on: [prometheus]

volumes:
  cache:
  models:
  prometheus:
  redis:
  state:
