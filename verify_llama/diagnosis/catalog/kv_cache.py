"""Known faults of cached decoding."""

import numpy as np

from verify_llama.diagnosis.fault_model import KnownFault
from verify_llama.diagnosis.oracle_patches import patch_mask

# fmt: off
FAULTS = [
    KnownFault("cache-unused", "kv_cache", "a call sees nothing from earlier calls", "attend to the cached keys too",
        patch_mask(lambda mask, q, k, v: mask & (k >= q.call_start))),
    KnownFault("mask-top-left", "kv_cache", "on a warm cache, the causal mask starts at key 0 in {value}",
        "offset the mask by start_pos; is_causal=True does not",
        patch_mask(lambda mask, q, k, v: np.where((q.call_start > 0)
            & (q.call_end - q.call_start > (v == "chunks")), k <= q.index - q.call_start, mask)),
        values=("chunks", "every call")),
    KnownFault("chunk-unmasked", "kv_cache", "a chunk on a warm cache has no causal mask",
        "mask whenever there is more than one new token",
        patch_mask(lambda mask, q, k, v: mask | ((k > q.index) & (q.call_start > 0)))),
    KnownFault("step-misses-itself", "kv_cache", "a decoding step does not see its own key",
        "write to the cache before reading it, up to start_pos + n",
        patch_mask(lambda mask, q, k, v: mask & ((k < q.index) | (q.call_end - q.call_start > 1) | (q.index == 0)))),
    KnownFault("step-unmasked", "kv_cache", "a decoding step ignores the window", "mask single steps too",
        patch_mask(lambda mask, q, k, v: mask | (q.call_end - q.call_start == 1)),
        applies_to=lambda c: c.sliding_window),
]
# fmt: on
