"""Known faults of the embedding."""

import math

import numpy as np

from verify_llama.diagnosis.fault_model import FitRange, KnownFault
from verify_llama.diagnosis.oracle_patches import (
    patch_result,
)

# fmt: off
FAULTS = [
    KnownFault("embedding-scale-hidden", "embedding", "embeddings are multiplied by sqrt(hidden_size)",
        "use the embedding rows as they are", patch_result("embed", lambda x, v: x * math.sqrt(x.shape[-1]))),
    KnownFault("embedding-scale", "embedding", "embeddings are multiplied by {value:g}",
        "use the embedding rows as they are", patch_result("embed", np.multiply), values=FitRange()),
    KnownFault("token-wrap", "embedding", "token ids wrap around at {value}", "keep token ids in 32 bits or more",
        {"embed": lambda o, original, v, tokens: original(tokens % v)}, values=(256, 32000, 32768, 65536)),
    KnownFault("token-zeroed", "embedding", "token {value} is embedded as zeros", "treat no id as padding",
        {"embed": lambda o, original, v, tokens: original(tokens) * (tokens != v)[..., None]}, values=(0, 1, 2)),
]
# fmt: on
