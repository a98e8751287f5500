"""The harness's own time and memory in `check --config`. The subject's process imports this file as its adapter.

python benchmarks/packed_share.py HuggingFaceTB/SmolLM2-135M
"""

import os
import resource
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path


def load(case):
    """After each call, writes this process's CPU seconds outside the subject's code."""
    start = time.process_time()
    from sparse_products import use_sparse_products

    from verify_llama.selftest.model import Model

    model, products = Model(case), use_sparse_products()
    products.__enter__()
    subject_seconds = time.process_time() - start

    def forward(tokens, start_pos, products=products):  # the default keeps the context open
        nonlocal subject_seconds
        start = time.process_time()
        logits = model(tokens, start_pos)
        subject_seconds += time.process_time() - start
        Path(os.environ["SECONDS_FILE"]).write_text(str(time.process_time() - subject_seconds))
        return logits

    return forward


def main():
    from verify_llama.runner.adapter import check_subject
    from verify_llama.subjects.executors.subprocess import SubprocessExecutor

    with tempfile.NamedTemporaryFile() as file:
        os.environ["SECONDS_FILE"] = file.name
        with closing(SubprocessExecutor(__file__, "cpu", 600)) as executor:
            report = check_subject(executor, dtype="bfloat16", config=sys.argv[1])
        seconds = time.process_time() + float(file.read())
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(
        f"{report.verdict}: {seconds:.1f} CPU seconds in both processes, and {peak_gigabytes:.2f} GB in the harness's"
    )


if __name__ == "__main__":
    main()
