#!/usr/bin/env bash
# Run the product with Windows' own Python and wheels: tests/wine.sh FOLDER. It needs Wine 10, micromamba and uv.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
mkdir -p "$1" && cd "$1"
[ -d python ] || micromamba create -q -y -p "$PWD/python" --platform win-64 -c conda-forge python=3.12
uv pip install -q --python-platform windows --python-version 3.12 --target python/Lib/site-packages \
    --reinstall-package convsmith "$root[medical]"
export WINEPREFIX=$PWD/prefix WINEDEBUG=-all WINEPATH=$PWD/python/Library/bin
unset PYTHONDONTWRITEBYTECODE # uv compiles nothing, so every start would
export KMP_AFFINITY=disabled # Wine lacks a call with which Intel's OpenMP maps the cores
export WINEDLLOVERRIDES='ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b' # Microsoft's, which come with that Python
wine python/python.exe "$root/tests/platform_scenario.py" 2>&1 </dev/null | cat
