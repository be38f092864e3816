# Four images, chosen with --target, and built from the repository's root:
#
#   cpu      an inference service with the transformers engine
#   buffer   the buffer service. It shares the layers of `cpu`, as image processors need torchvision.
#   sglang   an inference service that launches the SGLang of an official image
#   vllm     the same for vLLM. It needs --build-arg ENGINE_IMAGE=vllm/vllm-openai:v0.36.0
#
# APT_PACKAGES and PIP_PACKAGES add your own packages to each, in layers above torch's.
# The classic builder builds every stage above its target, so the stages go from light to heavy.
# An index's URL may hold a password, so only stages that are thrown away are told of one.

ARG BASE=python:3.11-slim-bookworm
ARG SGLANG_IMAGE=lmsysorg/sglang:v1.0.1
ARG ENGINE_IMAGE=${SGLANG_IMAGE}

FROM ${BASE} AS wheel
ARG PIP_INDEX_URL
ENV PIP_NO_CACHE_DIR=1
COPY pyproject.toml README.md LICENSE /source/
COPY services /source/services
RUN python3 -m venv /build && /build/bin/pip wheel --no-deps --wheel-dir /wheel /source

FROM ${BASE} AS cpu-packages
ARG PIP_INDEX_URL
ARG TORCH_INDEX
ENV PIP_NO_CACHE_DIR=1
COPY requirements/server.txt requirements/dev.txt scripts/install-torch.sh /requirements/
RUN python3 -m venv /opt/rolloutd \
    && /opt/rolloutd/bin/pip install --no-deps -r /requirements/server.txt \
    && TORCH_CPU=1 TORCH_VISION=1 /requirements/install-torch.sh /opt/rolloutd/bin/python \
        -c /requirements/dev.txt \
    && /opt/rolloutd/bin/python -c "import torchvision"

FROM ${BASE} AS cpu-base
COPY --from=cpu-packages /opt/rolloutd /opt/rolloutd
ARG SANDBOX_PACKAGES=bubblewrap
ARG APT_PACKAGES
RUN [ -z "$SANDBOX_PACKAGES$APT_PACKAGES" ] || (apt-get update -q \
    && apt-get install -y -q --no-install-recommends $SANDBOX_PACKAGES $APT_PACKAGES \
    && rm -r /var/lib/apt/lists/*)

FROM cpu-base AS cpu-wheels
ARG PIP_INDEX_URL
ARG PIP_PACKAGES
COPY --from=wheel /wheel /wheel
COPY deploy/add-wheels.sh /
RUN /add-wheels.sh /opt/rolloutd/bin/python /wheel "$PIP_PACKAGES"

# Any user may run these images, since that must be whoever owns the trainer's weights.
FROM cpu-base AS cpu
COPY --from=cpu-wheels /wheel /wheel
RUN /opt/rolloutd/bin/pip install --no-cache-dir --no-index --no-deps /wheel/*.whl \
    && install -d -m 1777 /models /state /cache
ENV PATH=/opt/rolloutd/bin:$PATH HF_HOME=/models HOME=/cache USER=rolloutd
WORKDIR /state
USER 1000:1000
ENTRYPOINT ["rolloutd"]

FROM cpu AS buffer
EXPOSE 8000 50051

# rolloutd gets an environment of its own, so that none of the image's packages changes. That falls
# back on the image's packages, for the torch that receives adapters and the torchvision that resizes.
FROM ${ENGINE_IMAGE} AS gpu-packages
ARG PIP_INDEX_URL
COPY requirements/server.txt /requirements/
RUN python3 -m venv --without-pip /opt/rolloutd \
    && python3 -m pip --python /opt/rolloutd/bin/python install --no-cache-dir --no-deps \
        pip -r /requirements/server.txt \
    && python3 -c "import site; print(f'import site; [*map(site.addsitedir, {site.getsitepackages()})]')" \
        >"$(echo /opt/rolloutd/lib/python3*/site-packages)/engine.pth" \
    && /opt/rolloutd/bin/python -c "import torchvision"

FROM ${ENGINE_IMAGE} AS gpu-base
COPY --from=gpu-packages /opt/rolloutd /opt/rolloutd
# flashinfer writes into its package of kernels on some paths, whichever user runs it.
RUN install -d -m 1777 /models /state /cache \
    && python3 -c "import importlib.util as u; s = u.find_spec('flashinfer_cubin'); \
print(*s.submodule_search_locations if s else ())" \
    | xargs -r -I FOLDER find FOLDER -type d -exec chmod a+w {} +
ARG SANDBOX_PACKAGES=bubblewrap
ARG APT_PACKAGES
RUN [ -z "$SANDBOX_PACKAGES$APT_PACKAGES" ] || (apt-get update -q \
    && apt-get install -y -q --no-install-recommends $SANDBOX_PACKAGES $APT_PACKAGES \
    && rm -r /var/lib/apt/lists/*)

FROM gpu-base AS gpu-wheels
ARG PIP_INDEX_URL
ARG PIP_PACKAGES
COPY --from=wheel /wheel /wheel
COPY deploy/add-wheels.sh /
RUN /add-wheels.sh /opt/rolloutd/bin/python /wheel "$PIP_PACKAGES"

FROM gpu-base AS gpu
COPY --from=gpu-wheels /wheel /wheel
RUN /opt/rolloutd/bin/pip install --no-cache-dir --no-index --no-deps /wheel/*.whl
# A server keeps the image's own PATH, and a program's `python` is the one with your packages.
ENV SERVER_PATH=$PATH
# Kernels that are compiled on first use are kept under HOME.
ENV PATH=/opt/rolloutd/bin:$PATH HF_HOME=/models HOME=/cache USER=rolloutd
WORKDIR /state
USER 1000:1000
ENTRYPOINT ["rolloutd"]

FROM gpu AS sglang
ENV ROLLOUTD_INFERENCE__SGLANG_COMMAND="[env, 'PATH=$SERVER_PATH', python3, -m, sglang.launch_server]"

FROM gpu AS vllm
RUN python -c "import importlib.util as u, sys; \
u.find_spec('vllm') or sys.exit('give --build-arg ENGINE_IMAGE=vllm/vllm-openai:v0.36.0')"
ENV ROLLOUTD_INFERENCE__VLLM_COMMAND="[env, 'PATH=$SERVER_PATH', python3, -m, vllm.entrypoints.cli.main, serve]"
