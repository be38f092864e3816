# Three images, chosen with --target, and built from the repository's root:
#
#   buffer   the buffer service, with no torch
#   cpu      an inference service with the transformers engine
#   sglang   an inference service that launches the SGLang of an official image
#
# APT_PACKAGES adds to the last two, as `bubblewrap` does for the code judge.
# The classic builder builds every stage above its target, so the stages go from light to heavy.
# An index's URL may hold a password, so only stages that are thrown away are told of one.

ARG BASE=python:3.11-slim-bookworm
ARG SGLANG_IMAGE=lmsysorg/sglang:v1.0.1

FROM ${BASE} AS wheel
ARG PIP_INDEX_URL
ENV PIP_NO_CACHE_DIR=1
COPY pyproject.toml README.md LICENSE /source/
COPY services /source/services
RUN python3 -m venv /build && /build/bin/pip wheel --no-deps --wheel-dir /wheel /source

FROM ${BASE} AS server-packages
ARG PIP_INDEX_URL
ENV PIP_NO_CACHE_DIR=1
COPY requirements/server.txt /requirements/
RUN python3 -m venv /opt/rolloutd && /opt/rolloutd/bin/pip install --no-deps -r /requirements/server.txt

# Any user may run these images, since that must be whoever owns the trainer's weights.
FROM ${BASE} AS runtime
RUN install -d -m 1777 /models /state /cache
ENV PATH=/opt/rolloutd/bin:$PATH HF_HOME=/models HOME=/cache USER=rolloutd
WORKDIR /state
ENTRYPOINT ["rolloutd"]

FROM runtime AS buffer
COPY --from=server-packages /opt/rolloutd /opt/rolloutd
COPY --from=wheel /wheel /wheel
RUN pip install --no-cache-dir --no-deps /wheel/*.whl
USER 1000:1000
EXPOSE 8000 50051

FROM server-packages AS cpu-packages
ARG PIP_INDEX_URL
ARG TORCH_INDEX
COPY requirements/dev.txt scripts/install-torch.sh /requirements/
RUN TORCH_CPU=1 /requirements/install-torch.sh /opt/rolloutd/bin/python -c /requirements/dev.txt

FROM runtime AS cpu
ARG APT_PACKAGES
RUN [ -z "$APT_PACKAGES" ] || (apt-get update -q \
    && apt-get install -y -q --no-install-recommends $APT_PACKAGES && rm -r /var/lib/apt/lists/*)
COPY --from=cpu-packages /opt/rolloutd /opt/rolloutd
COPY --from=wheel /wheel /wheel
RUN pip install --no-cache-dir --no-deps /wheel/*.whl
USER 1000:1000

# rolloutd gets an environment of its own, so that none of SGLang's packages changes.
FROM ${SGLANG_IMAGE} AS sglang-packages
ARG PIP_INDEX_URL
COPY requirements/server.txt /requirements/
COPY --from=wheel /wheel /wheel
RUN python3 -m venv --without-pip /opt/rolloutd \
    && python3 -m pip --python /opt/rolloutd/bin/python install --no-cache-dir --no-deps \
        -r /requirements/server.txt /wheel/*.whl

FROM ${SGLANG_IMAGE} AS sglang
ARG APT_PACKAGES
RUN [ -z "$APT_PACKAGES" ] || (apt-get update -q \
    && apt-get install -y -q --no-install-recommends $APT_PACKAGES && rm -r /var/lib/apt/lists/*)
COPY --from=sglang-packages /opt/rolloutd /opt/rolloutd
# flashinfer writes into its package of kernels on some paths, whichever user runs it.
RUN install -d -m 1777 /models /state /cache \
    && (command -v python || ln -s "$(command -v python3)" /usr/local/bin/python) \
    && python3 -c "import importlib.util as u; s = u.find_spec('flashinfer_cubin'); \
print(*s.submodule_search_locations if s else ())" \
    | xargs -r -I FOLDER find FOLDER -type d -exec chmod a+w {} +
# Kernels that are compiled on first use are kept under HOME.
ENV HF_HOME=/models HOME=/cache USER=rolloutd \
    ROLLOUTD_INFERENCE__SGLANG_COMMAND="[python3, -m, sglang.launch_server]"
WORKDIR /state
USER 1000:1000
ENTRYPOINT ["/opt/rolloutd/bin/rolloutd"]
