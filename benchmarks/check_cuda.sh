#!/bin/sh
# Run from the repository root: every check and measurement that needs a GPU. Requires cupy and liger-kernel.
set -eux
check="python -m verify_llama check --device cuda"
directory=$(mktemp -d)
trap 'rm -r "$directory"' EXIT

for dtype in float32 bfloat16 float16; do
    $check --impl llama_impl:triton --dtype $dtype
done
$check --impl llama_impl:triton_int8 --dtype bfloat16
python benchmarks/cuda_subjects.py "$directory"
for config in "$directory"/*.json; do
    $check --impl llama_impl:triton --dtype bfloat16 --config "$config"
done
for tool in memcheck racecheck; do
    compute-sanitizer --tool $tool --error-exitcode 1 python -m pytest -q tests/llama_impl/triton_cases.py -k "not fault"
done
python benchmarks/speed.py --cuda-targets

python -m pytest -q oracles/test_execution.py tests/probes/test_sizes.py -k "cupy or cuda"
python benchmarks/harness.py oracle --rounds 1 --device cuda --layers 32
$check --impl benchmarks/cuda_subjects.py:load_with_cudnn --dtype bfloat16
$check --impl benchmarks/cuda_subjects.py:load_with_liger --dtype bfloat16
$check --impl examples/liger_kernel_adapter.py --dtype bfloat16 --gradients
python -m verify_llama selftest --device cuda
