#!/bin/sh
# `pip install` into the image's environment: from wheels/ alone, if that holds any.
set -eu
if ls wheels/*.whl >/dev/null 2>&1; then
    set -- --no-index --find-links wheels "$@"
fi
python3 -m pip --python /opt/farcall/bin/python install "$@"
