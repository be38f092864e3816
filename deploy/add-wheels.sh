#!/bin/sh
# add-wheels.sh PYTHON FOLDER "PACKAGE..."
#
# Puts into FOLDER, beside rolloutd's wheel, the wheels that PYTHON lacks for these packages. An
# image can then install them with no index, and holds no second copy of what it has already.
set -eu
python=$1 folder=$2 packages=$3
[ -n "$packages" ] || exit 0
export PIP_NO_CACHE_DIR=1
rolloutd=$(echo "$folder"/rolloutd-*.whl)
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

"$python" -m pip freeze --all >"$work/before"
# torch stays, as torchvision and the engine work only with the build that they came with.
grep -E '^torch(vision)?==' "$work/before" >"$work/torch" || true
set -f # The brackets of an extra are no pattern.
"$python" -m pip install -c "$work/torch" "$rolloutd[server]" $packages
"$python" -m pip freeze --all --exclude rolloutd >"$work/after"
if grep -vxFf "$work/before" "$work/after" >"$work/added"; then
  "$python" -m pip wheel --no-deps --wheel-dir "$folder" -r "$work/added"
fi
