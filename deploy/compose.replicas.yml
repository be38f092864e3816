# docker compose -f docker-compose.yml -f deploy/compose.replicas.yml up --scale buffer=3
#
# Several buffers. One leads, and all of them store and serve tokens. Only one container can have a
# port of the host, so a proxy takes the ports over, and passes each connection to the leader.
services:
  buffer:
    deploy: {replicas: 2}
    ports: !reset []
    healthcheck: # A standby is healthy too.
      test: [CMD, python, -c, "import urllib.request as u; u.build_opener(u.ProxyHandler({})).open('http://127.0.0.1:8000/healthz')"]

  leader:
    image: ${HAPROXY_IMAGE:-haproxy:3.0-alpine}
    command: [haproxy, -db, -f, /etc/leader.cfg]
    environment: {BUFFERS: buffer}
    restart: unless-stopped
    volumes:
      - ./deploy/kubernetes/haproxy.cfg:/etc/leader.cfg:ro
    ports:
      - 127.0.0.1:${GRPC_PORT:-50051}:50051
      - 127.0.0.1:${HTTP_PORT:-8000}:8000
    depends_on:
      buffer: {condition: service_healthy}
    healthcheck:
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:8000/readyz"]
      interval: 3s
      timeout: 5s
      start_period: 30m # A large run takes a while to load.
