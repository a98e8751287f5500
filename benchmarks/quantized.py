"""The fraction of the selftest's mutants that are detected in a 4-bit subject that declares its quantizer."""

import argparse
import sys

import torch

from llama_impl.config import DTYPES
from verify_llama.selftest.mutants import MUTANTS
from verify_llama.selftest.quantized import find_first_failures

TARGET = 0.9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    names = [name for name, mutant in MUTANTS.items() if arguments.dtype not in mutant.hidden_in]
    missed = [name for name, probe in find_first_failures(names, arguments.dtype, arguments.seed) if probe is None]
    fraction = 1 - len(missed) / len(names)
    print(f"{arguments.dtype}: {len(names) - len(missed)} of {len(names)} detected ({fraction:.1%}); missed: {missed}")
    return int(fraction < TARGET)


if __name__ == "__main__":
    sys.exit(main())
