# docker compose -f docker-compose.yml -f deploy/compose.gpu.yml -f deploy/compose.vllm.yml up
#
# The inference service launches vLLM on each GPU, in SGLang's place.
services:
  inference:
    image: rolloutd-inference-vllm
    build:
      target: vllm
      args:
        ENGINE_IMAGE: ${VLLM_IMAGE:-vllm/vllm-openai:v0.36.0}
    environment:
      ROLLOUTD_INFERENCE__ENGINE: vllm
