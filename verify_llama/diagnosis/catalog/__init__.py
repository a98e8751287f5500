"""Every fault that can be named, one module for each component.

CATALOG holds the faults of the model, each as a patch of the oracle. In the lambdas, `o` is the oracle, `original` the
method being replaced, `c` the config and `v` the fault's value. `sampler` and `tokenizer` hold their own lists.
"""

from verify_llama.diagnosis.catalog import (
    attention,
    embedding,
    families,
    ffn,
    kv_cache,
    lm_head,
    norm,
    residual,
    rope,
    rope_scaling,
)

CATALOG = [
    fault
    for module in (families, embedding, lm_head, norm, rope, rope_scaling, attention, kv_cache, ffn, residual)
    for fault in module.FAULTS
]
