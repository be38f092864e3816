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
    APT_PACKAGES: null
    PIP_PACKAGES: null
    SANDBOX_PACKAGES: null

x-environment: &environment
  <<: *proxies # For model downloads and outside judges. The services never use one among themselves.
  HF_ENDPOINT: null
  HF_TOKEN: null
  PIP_INDEX_URL: "" # These two are for the build, and may hold passwords.
  TORCH_INDEX: ""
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
  env_file: [{path: .env, required: false}] # For the variables that a config names.

# At the same path as on the host, so that the trainer's paths work as they are.
x-weights: &weights ${WEIGHTS_DIR:-${PWD}/weights}:${WEIGHTS_DIR:-${PWD}/weights}:ro

x-health: &health
  interval: 3s
  timeout: 5s
  retries: 5
  start_period: 30m # The first start downloads the model.

services:
  # Gives the volumes to RUN_AS, who may have changed since the last start. The weights folder is
  # the host's, and changes hands only if Docker has just made it: empty, and owned by root.
  # The socket's folder is open to all, as the image runs Redis as a user of its own.
  volumes:
    image: *base
    user: "0:0"
    network_mode: none
    environment: {OWNER: *user}
    command:
      - sh
      - -c
      - chmod 1777 /socket && chown -R "$$OWNER" /models /state /cache && find /weights -maxdepth 0 -empty -user 0 -exec chown "$$OWNER" {} +
    volumes:
      - models:/models
      - state:/state
      - cache:/cache
      - socket:/socket
      - ${WEIGHTS_DIR:-${PWD}/weights}:/weights

  redis:
    image: ${REDIS_IMAGE:-redis:7.4-alpine}
    network_mode: none # It has no password. Only the buffer mounts its socket.
    environment:
      MAXMEMORY: ${REDIS_MAXMEMORY:-}
    # The default limit is a quarter of the machine's memory, or of the container's if that is less.
    # The official image's entrypoint hands over to its own user.
    command:
      - sh
      - -c
      - |
        read _ kb _ </proc/meminfo && bytes=$$((kb * 1024))
        for limit in $$(grep -hs '^[0-9]' /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes); do
          [ "$$limit" -ge "$$bytes" ] || bytes=$$limit
        done
        exec $$(command -v docker-entrypoint.sh) redis-server --dir /data --save "" --appendonly yes --appendfsync always \
          --port 0 --unixsocket /socket/redis.sock --unixsocketperm 777 \
          --maxmemory "$${MAXMEMORY:-$$((bytes / 4))}" --maxmemory-policy noeviction
    restart: unless-stopped
    volumes:
      - redis:/data
      - socket:/socket
    depends_on:
      volumes: {condition: service_completed_successfully}
    healthcheck:
      <<: *health
      test: [CMD-SHELL, redis-cli -s /socket/redis.sock ping | grep PONG]

  buffer:
    <<: *service
    build: {<<: *build, target: buffer}
    command: [buffer, "/config/${CONFIG_FILE:-run.yaml}"]
    environment:
      <<: *environment
      ROLLOUTD_REDIS_URL: unix:///socket/redis.sock
      ROLLOUTD_BUFFER__HOST: 0.0.0.0
      ROLLOUTD_BUFFER__GRPC_PORT: "50051"
      ROLLOUTD_BUFFER__HTTP_PORT: "8000"
      TMPDIR: /cache # Unpacked datasets can be large, and /tmp is memory.
    # A folder outside the mounts would be lost with the container, so the buffer must refuse it.
    read_only: true
    tmpfs: [/tmp]
    volumes:
      - ${CONFIG_DIR:-./services/rolloutd/demo}:/config # Exports and checkpoints may go here.
      - ${DATA_DIR:-/dev/null}:${DATA_DIR:-/mnt/no-data}
      - *weights
      - models:/models
      - state:/state
      - cache:/cache
      - socket:/socket
    ports: # These allow only one buffer. deploy/compose.replicas.yml is for more.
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
      OMP_WAIT_POLICY: PASSIVE # Idle threads would spin on the cores that other replicas need.
    volumes:
      - ${CONFIG_DIR:-./services/rolloutd/demo}:/config:ro
      - ${DATA_DIR:-/dev/null}:${DATA_DIR:-/mnt/no-data}:ro
      - *weights
      - models:/models
      - state:/state
      - cache:/cache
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
  socket:
  state:
