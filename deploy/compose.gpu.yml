# docker compose -f docker-compose.yml -f deploy/compose.gpu.yml up
#
# One inference service takes every GPU, and launches an SGLang server on each.
services:
  inference:
    image: rolloutd-inference-sglang # Under the CPU image's name, `up` would not build it.
    build:
      target: sglang
      args:
        SGLANG_IMAGE: ${SGLANG_IMAGE:-lmsysorg/sglang:v1.0.1}
    environment:
      ROLLOUTD_INFERENCE__ENGINE: sglang
    shm_size: 32g
    ulimits:
      memlock: -1
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
