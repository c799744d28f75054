#!/usr/bin/env bash
# Everything that needs an NVIDIA GPU of the H100's generation or later.
#
#   scripts/gpu.sh [tests|sanitizer|train|bench|runs]...     with no argument, all five
#
# Uses the python3 on the PATH, which needs frnn's dependencies, JAX for CUDA and pytest. The
# sanitizer needs nvcc and compute-sanitizer on the PATH; train needs mpirun and FRNN_TEST_DATA.
set -euo pipefail
cd "$(dirname "$0")/.."

export PYTHONUNBUFFERED=1
export JAX_DISABLE_MOST_OPTIMIZATIONS=0 # test the programs that users run
export XLA_PYTHON_CLIENT_PREALLOCATE=false # the GPU is shared with PyTorch, and between ranks
((EUID)) || export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 # as in a container
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

fail() {
    echo "gpu.sh: $*" >&2
    exit 1
}

part_tests() {
    local files workers=()
    # Only these are imported, so that other tests' optional packages are not needed here.
    mapfile -t files < <(grep -rl --include='test_*.py' 'mark\.gpu' tests)
    python3 -c 'import xdist' 2>/dev/null && workers=(-n auto --maxprocesses 12)
    # Tests compile dozens of small programs, and tuning their products would take most of the time.
    local -x XLA_FLAGS="${XLA_FLAGS:-} --xla_gpu_autotune_level=0"
    python3 -m pytest -q -m gpu "${workers[@]}" "${files[@]}"
    # These run on any device, and take other paths on a GPU, whose TF32 would blur the comparison.
    JAX_DEFAULT_MATMUL_PRECISION=highest python3 -m pytest -q "${workers[@]}" \
        tests/models/test_packing.py tests/train/test_background.py
}

compile_driver() { # name, cell, width, type, exact, clusters, further flags
    nvcc -std=c++17 -arch=native -lineinfo -Ifrnn/models/kernels/cuda -DFRNN_CELL="$2" -DFRNN_WIDTH="$3" \
        -DFRNN_HALF="$4" -DFRNN_EXACT="$5" -DFRNN_CLUSTERS="$6" -DFRNN_SHARED_BYTES=232448 "${@:7}" \
        tests/models/kernels/sanitise.cu -o "$scratch/$1"
}

sanitise() { # tool, driver, its arguments
    compute-sanitizer --error-exitcode 1 --print-limit 5 --tool "$1" "$scratch/$2" "${@:3}"
}

sanitise_all() { # tool
    # Members, steps and tiles. Where tiles outnumber teams, they take turns, go abreast or wait.
    sanitise "$1" cluster 1 1 1 1 6 67 2 3 20
    sanitise "$1" block 2 10 3
    sanitise "$1" wavefront 2 10 3
    sanitise "$1" gru 2 4 3
    sanitise "$1" grid 1 5 5 2 5 14
    sanitise "$1" wide 2 4 6
    sanitise "$1" exact 2 5 3
}

# Without JAX, which packs many buffers into one allocation and so hides an overrun from memcheck.
part_sanitizer() {
    compile_driver faulty Lstm 200 f16 0 1 -DPLANT_FAULTS &
    compile_driver cluster Lstm 200 f16 0 1 &
    compile_driver block Lstm 24 bf16 0 1 &
    compile_driver wavefront Gru 104 f16 0 1 &
    compile_driver gru Gru 264 f16 0 1 &
    compile_driver grid Lstm 104 f16 0 0 -DFRNN_MOST_BLOCKS=12 &
    compile_driver wide Lstm 536 f16 0 1 -DFRNN_MOST_BLOCKS=34 &
    compile_driver exact Lstm 200 f16 1 1 &
    wait
    for tool in memcheck racecheck initcheck; do
        if sanitise "$tool" faulty 1 3 1 >"$scratch/report" 2>&1; then
            fail "$tool missed a planted fault"
        fi
        grep -Eq 'time_loop|(forward|backward)::' "$scratch/report" ||
            fail "$tool did not see the kernels: $(cat "$scratch/report")"
        echo "$tool finds its planted fault"
    done
    local -A running
    local failed=()
    for tool in memcheck racecheck initcheck synccheck; do
        sanitise_all "$tool" >"$scratch/$tool" 2>&1 &
        running[$tool]=$!
    done
    for tool in "${!running[@]}"; do
        if wait "${running[$tool]}"; then
            echo "$tool: $(grep -c '^ran' "$scratch/$tool") runs are clean"
        else
            failed+=("$tool")
            cat "$scratch/$tool"
        fi
    done
    ((${#failed[@]} == 0)) || fail "not clean under ${failed[*]}"
}

part_bench() {
    python3 -m frnn bench grid
    python3 -m frnn bench scoring
    FRNN_LOOP=fused python3 -m frnn bench scoring
}

part_runs() {
    python3 -m frnn bench run
    python3 -m frnn bench run --preset
    python3 -m frnn bench devices
    python3 -m frnn bench precision
    python3 -m frnn bench scaling --parts converge --jobs 5 model.width=200 training.epochs=10
    python3 -m frnn bench scaling --parts converge --jobs 5 model.width=200 training.epochs=10 \
        training.sampler=random
}

train_on_two_ranks() { # name, overrides
    mpirun --bind-to none -n 2 python3 -m frnn.train conf/mast.yaml training.precision=fp16 \
        "data.source=$FRNN_TEST_DATA/mast/shots.parquet" "out=$scratch/$1" "${@:2}" 2>&1 | tee "$scratch/$1.log"
    grep -q "fused backend (" "$scratch/$1.log" || fail "$1: training did not use the fused backend"
    grep -q "GPU utilisation" "$scratch/$1.log" || fail "$1: training did not see the GPU work"
}

part_train() {
    if [[ -z ${FRNN_TEST_DATA:-} ]]; then
        echo "skipped: FRNN_TEST_DATA does not name a folder of real shots"
        return
    fi
    train_on_two_ranks average training.epochs=3 parallel.overlap=true parallel.messages=fp16
    train_on_two_ranks async training.epochs=3 parallel.sync=async
    train_on_two_ranks sequential training.epochs=3 training.sampler=sequential
}

(($#)) || set -- tests sanitizer train bench runs
for part; do
    declare -F "part_$part" >/dev/null ||
        fail "no part '$part': choose tests, sanitizer, train, bench or runs"
done
# Without a GPU every test would be skipped, which would look like a pass.
python3 -c 'import jax; print(jax.devices("gpu")[0].device_kind)' 2>"$scratch/error" ||
    fail "JAX finds no GPU: $(tail -n 1 "$scratch/error")"
for part; do
    echo "== $part"
    "part_$part"
done
