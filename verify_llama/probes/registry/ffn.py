"""Probes of the FFN."""

from verify_llama.probes.configs import ALIGNED, ODD, ConfigSpec, with_options
from verify_llama.probes.inputs import make_calls
from verify_llama.probes.spec import WIDE_EXPONENT_DTYPES, ProbeSpec
from verify_llama.probes.weights import FFN, WeightSpec

# fmt: off
PREFILL = [
    ProbeSpec("ffn", "ffn", "the FFN alone", FFN, role="basic"),
    ProbeSpec("ffn-cold", "ffn", "gates near -4", WeightSpec(gate_std=1.0, gate_offsets=(-4,))),
    ProbeSpec("ffn-shut", "ffn", "most gates far below zero",
              WeightSpec(gate_std=0.5, gate_offsets=(0, -8, -11, -14, -20, -30, -60, -120))),
    ProbeSpec("ffn-warm", "ffn", "gates around 5", WeightSpec(gate_std=5.0, up_std=3.0)),
    ProbeSpec("ffn-hot", "ffn", "gates past 100", WeightSpec(gate_std=40.0, up_std=10.0)),
    ProbeSpec("ffn-range", "ffn", "products past float16's range", WeightSpec(gate_std=400.0, up_std=400.0),
              dtypes=WIDE_EXPONENT_DTYPES),
    ProbeSpec("ffn-size", "ffn", "the scale of its output",
              WeightSpec(gate_std=1.5, disjoint_channels=True, gain=0.125), role="output_scale"),
    ProbeSpec("ffn-odd", "ffn", "unaligned sizes", FFN, ODD),
    ProbeSpec("ffn-narrow", "ffn", "narrower than the model", FFN, ConfigSpec(ffn=40)),
    ProbeSpec("ffn-wide", "ffn", "4,352 units", FFN, ConfigSpec(heads=2, ffn=4352), make_calls([16], batch=2)),
    ProbeSpec("ffn-aligned", "ffn", "aligned widths", FFN, ALIGNED, make_calls([32], batch=2)),
    ProbeSpec("ffn-bias", "ffn", "biases", FFN, with_options(mlp_bias=True)),
]
# fmt: on
