"""Detection rates of `check --config`: the selftest's subjects, each loaded once at a real config.

python benchmarks/packed.py HuggingFaceTB/SmolLM2-135M --jobs 2
"""

import argparse
import fnmatch
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import cache, partial

import torch
from sparse_products import use_sparse_products

from llama_impl.checkpoint import read_config
from verify_llama.checks.model import compare_execution
from verify_llama.checks.session import open_session
from verify_llama.contract.calls import Logprobs
from verify_llama.probes.packed.source import generate_packed_source
from verify_llama.selftest.correct_variants import CORRECT_VARIANTS
from verify_llama.selftest.mutants import MUTANTS
from verify_llama.selftest.ordering import list_probes
from verify_llama.subjects.executors.in_process import InProcessExecutor

TOP_K = 20
# A mutant that matches a pattern is a fault only if the config meets the condition. Every other one counts.
CONDITIONS = {
    "*bias*": lambda c: c.attention_bias or c.mlp_bias,
    **dict.fromkeys(("window-ignored", "window-one-*", "window-s*"), lambda c: c.sliding_window),
    "step-ignores-window": lambda c: c.sliding_window,
    "ring-*": lambda c: c.sliding_window,
    "*scaling*": lambda c: c.rope_scaling,
    "regrown-table-unscaled": lambda c: c.rope_scaling,
    **{f"{kind}-*": lambda c, kind=kind: c.rope_type == kind for kind in ("linear", "dynamic", "llama3", "yarn")},
    "table-ends-at-max-positions": lambda c: c.rope_type in ("linear", "yarn"),
    "scale-fixed-for-128": lambda c: c.head_dim != 128,
    "eps-fixed-1e-5": lambda c: c.rms_norm_eps != 1e-5,
    "theta-fixed-500000": lambda c: c.rope_theta != 500000,
    "head-always-tied": lambda c: not c.tie_word_embeddings,
    "tied-head-never-loaded": lambda c: c.tie_word_embeddings,
    "ids-in-uint16": lambda c: c.vocab_size > 65536,
    "vocabulary-tail-dropped": lambda c: c.vocab_size % 8,
    "ffn-tail-dropped": lambda c: c.intermediate_size % 4,
    "norm-reads-4096-channels": lambda c: c.hidden_size > 4096,
    "scale-ignores-head-dim": lambda c: c.head_dim * c.num_attention_heads != c.hidden_size,
    "step-serves-8-heads-of-a-group": lambda c: c.num_attention_heads > 8 * c.num_key_value_heads,
    "keys-permuted-by-query-heads": lambda c: c.num_key_value_heads * c.head_dim % (2 * c.num_attention_heads) == 0,
    "decode-reads-16384-keys": lambda c: c.max_position_embeddings > 16384,
    "layers-sorted-as-text": lambda c: False,  # like a fault in layer 2 or later, it needs --layers
}


def can_occur(name, config):
    return MUTANTS[name].layer in (None, -1, 0, 1) and all(
        condition(config) for pattern, condition in CONDITIONS.items() if fnmatch.fnmatch(name, pattern)
    )


get_source = cache(generate_packed_source)


def select_logits(sequence, rows):
    return rows if sequence.checked_ids is None else rows[:, sequence.checked_ids]


def select_top_k(sequence, rows):
    values, ids = torch.from_numpy(rows).log_softmax(-1).topk(TOP_K)
    return Logprobs(ids.numpy(), values.numpy(), is_top_k=True)


OBSERVABLES = {"logits": select_logits, "top-k": select_top_k}


def run_subject(options, name):
    """For each observable, the first failing check, or else the one with the largest ratio."""
    load, component = (MUTANTS[name].load, MUTANTS[name].component) if name in MUTANTS else (CORRECT_VARIANTS[name], "")
    source, outcomes = get_source(options.config, options.seed, None, None), {}
    with closing(InProcessExecutor(load, options.device)) as executor, use_sparse_products():
        session = open_session(executor, options.dtype, options.seed, source)
        session = session.load_shared_model(list(map(session.plan.get_probe, session.plan.get_names(None))))
        for probe in list_probes(session, component):
            pending = [key for key in OBSERVABLES if key not in outcomes or outcomes[key].passed]
            if not pending or probe.get_skip_reason(session.limits):
                continue
            # One run of the subject, with every id of the checked rows, serves both observables.
            sequences = [replace(sequence, checked_ids=None) for sequence in probe.call_sequences]
            execution = session.run_probe(replace(probe, requests=sequences))
            for key in pending:
                outputs = list(map(OBSERVABLES[key], probe.call_sequences, execution.results))
                for check in compare_execution(probe, session.precision, replace(execution, results=outputs)).checks:
                    if key not in outcomes or not check.passed or check.ratio > outcomes[key].ratio:
                        outcomes[key] = check
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--subject", action="append", help="a name or a glob; all if unset")
    options = parser.parse_args()
    config = read_config(options.config)
    names = [*(name for name in MUTANTS if can_occur(name, config)), *CORRECT_VARIANTS]
    names = [name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in options.subject or "*")]
    print(f"{len(MUTANTS) - sum(can_occur(name, config) for name in MUTANTS)} mutants cannot occur at this config")
    results = {}
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        for name, outcomes in zip(names, pool.map(partial(run_subject, options), names), strict=True):
            results[name] = outcomes
            print(name, {key: (one.passed, one.name, one.ratio) for key, one in outcomes.items()}, flush=True)
    mutants = [name for name in names if name in MUTANTS]
    for key in OBSERVABLES:
        missed = [name for name in mutants if results[name][key].passed]
        false_alarms = [name for name in names if name not in MUTANTS and not results[name][key].passed]
        print(f"== {key}: detected {len(mutants) - len(missed)}/{len(mutants)}, missed {missed}")
        print(f"== {key}: false alarms {len(false_alarms)}/{len(names) - len(mutants)} {false_alarms}")


if __name__ == "__main__":
    main()
