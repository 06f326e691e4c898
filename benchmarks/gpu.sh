#!/usr/bin/env bash
# Everything that needs a GPU: benchmarks/gpu.sh FOLDER RIVALS, with the arguments of versus.py.
set -euo pipefail
sets=$(realpath "$1") rivals=$(realpath "$2")
cd "$(dirname "$0")/.."
convsmith doctor --device cuda
pytest -q
export BENCHMARK_RESULTS=$PWD/benchmarks/results/gpu
python benchmarks/trainer.py "$sets/cifar10/train.npz" --networks 12
python benchmarks/versus.py "$sets" "$rivals" 120s
python benchmarks/papers.py cifar10 "$sets/cifar10/train.npz" --test "$sets/cifar10/test.npz"
