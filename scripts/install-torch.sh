#!/usr/bin/env bash
# Install the pinned torch: the CPU build, unless this machine has an NVIDIA GPU and TORCH_CPU is unset.
#
#   install-torch.sh PYTHON [more pip arguments]
set -euo pipefail

version=2.13.0
pip=("$1" -m pip install -q "${@:2}")

has_gpu() { [ -z "${TORCH_CPU:-}" ] && nvidia-smi -L >/dev/null 2>&1; }

if [ "$(uname -s)" != Linux ] || has_gpu; then
  "${pip[@]}" "torch==$version"
elif ! "${pip[@]}" "torch==$version+cpu" 2>/dev/null; then
  # The sources that pip is set up with have no CPU build, so take PyTorch's own.
  "${pip[@]}" --extra-index-url https://download.pytorch.org/whl/cpu "torch==$version+cpu"
fi
