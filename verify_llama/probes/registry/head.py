"""Probes of the embedding and the head."""

from verify_llama.probes.configs import ODD, ConfigSpec, with_options
from verify_llama.probes.inputs import generate_every_token, generate_high_ids
from verify_llama.probes.spec import ProbeSpec
from verify_llama.probes.weights import HEAD_ONLY, WeightSpec

# fmt: off
PREFILL = [
    ProbeSpec("head", "lm_head", "only the embedding and the head, on every token", HEAD_ONLY,
              inputs=generate_every_token, role="basic"),
    ProbeSpec("head-hot", "lm_head", "logits in the hundreds", WeightSpec(logit_std=60), role="large_logits"),
    ProbeSpec("head-odd", "lm_head", "unaligned sizes", HEAD_ONLY, ODD, generate_every_token, role="odd_sizes"),
    ProbeSpec("head-vocab", "lm_head", "token ids past 65,535", HEAD_ONLY, ConfigSpec(heads=1, vocab=66001),
              generate_high_ids, role="large_vocabulary"),
    ProbeSpec("head-tied", "lm_head", "tied embeddings", HEAD_ONLY, with_options(tie_word_embeddings=True)),
]
# fmt: on
