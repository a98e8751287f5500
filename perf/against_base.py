"""`verify-llama bench --base`, except that the base has a default, and one that gives no baseline is no error."""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this checkout, not the installed package

from llama_impl.errors import InputError
from verify_llama.latency.base_commit import compare_with_commit

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", help="a commit; if unset, HEAD when files have changed and otherwise its parent")
    for name, default in {"impl": "llama_impl", "ckpt": None, "dtype": "float32", "device": None}.items():
        parser.add_argument(f"--{name}", default=default)
    options = vars(parser.parse_args())
    try:
        sys.exit(compare_with_commit(options.pop("base"), **options, require_baseline=False))
    except InputError as error:
        parser.error(str(error))
