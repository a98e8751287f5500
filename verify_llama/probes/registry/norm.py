"""Probes of RMSNorm."""

from dataclasses import replace

from verify_llama.probes.configs import DEFAULT, ConfigSpec, with_options
from verify_llama.probes.inputs import make_calls
from verify_llama.probes.spec import ProbeSpec
from verify_llama.probes.weights import FFN, VALUES, WeightSpec

# fmt: off
FINAL = [
    ProbeSpec("norm", "norm", "rows of any scale and mean, weights far from 1", WeightSpec("varied", True),
              role="basic"),
    ProbeSpec("norm-tiny", "norm", "rows near sqrt(eps), and zero rows", WeightSpec("tiny")),
    ProbeSpec("norm-spiky", "norm", "outliers whose squares overflow float16", WeightSpec("outliers"), role="outliers"),
    ProbeSpec("norm-eps", "norm", "a large eps", WeightSpec("mixed"), with_options(rms_norm_eps=2e-3)),
    ProbeSpec("norm-small-eps", "norm", "a small eps", WeightSpec("tiny"), with_options(rms_norm_eps=3e-7)),
    ProbeSpec("norm-narrow", "norm", "8 channels", WeightSpec("varied"), ConfigSpec(heads=1, head_dim=8),
              role="narrow"),
    ProbeSpec("norm-wide", "norm", "4,224 channels", WeightSpec("varied", True),
              ConfigSpec(heads=1, head_dim=64, hidden=4224, ffn=32, vocab=64), make_calls([16], batch=2)),
]

BEFORE_SUBLAYERS = [
    *(
        ProbeSpec(f"norm-{sublayer}{suffix}", "norm", f"the norm before {sublayer}: {description}",
                  replace(weight_spec, embedding_distribution=rows, varied_norms=rows == "varied",
                      disjoint_channels=rows == "outliers"), config_spec)
        for sublayer, weight_spec in (("ffn", FFN), ("attention", VALUES))
        for suffix, rows, description, config_spec in (
            ("", "varied", "weights far from 1", DEFAULT),
            ("-tiny", "tiny", "rows near sqrt(eps)", DEFAULT),
            ("-spiky", "outliers", "outliers", DEFAULT),
            ("-eps", "mixed", "a large eps", with_options(rms_norm_eps=2e-3)),
        )
    ),
]
# fmt: on
