#!/bin/sh
# `pip install` into the image's environment: from wheels/ alone, if that holds any.
set -eu
if ls wheels/*.whl >/dev/null 2>&1; then
    set -- --no-index --find-links wheels "$@"
fi
python3 -m pip --python /opt/farcall/bin/python install "$@"

# Both distributions write the same files, so the one for GPUs must be written last.
pip="python3 -m pip --python /opt/farcall/bin/python"
if $pip show --quiet onnxruntime-gpu 2>/dev/null && $pip show --quiet onnxruntime 2>/dev/null; then
    $pip uninstall --yes onnxruntime
    "$0" --no-deps --force-reinstall onnxruntime-gpu
fi
