#!/bin/sh
# Builds FFCV in an environment of its own at $1, against conda-forge's OpenCV and libjpeg-turbo.
set -eu
micromamba create --quiet --yes --prefix "$1/lib-env" --override-channels --channel conda-forge \
    'libopencv=4.*=headless*' libjpeg-turbo pkg-config
"$UV" venv --quiet --allow-existing --python "$PYTHON" "$1"
"$UV" pip install --quiet --python "$1/bin/python" setuptools torch torchvision numba pillow psutil opencv-python-headless
PATH="$PATH:$1/lib-env/bin" PKG_CONFIG_PATH="$1/lib-env/lib/pkgconfig" LDFLAGS="-Wl,-rpath,$1/lib-env/lib" \
    "$UV" pip install --quiet --python "$1/bin/python" --no-build-isolation ffcv
