"""The limits that follow from serving a quantized checkpoint."""

from dataclasses import replace

from llama_impl.checkpoint import Checkpoint
from verify_llama.contract.limits import Limits

# llama.cpp's CPU kernels quantize the input of these matrices in blocks of 32, and that of the others in blocks of 256.
SMALL_BLOCK_SCHEMES = ("Q1_0", "Q2_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4", "NVFP4")
# Three mantissa bits have a relative error of 2.6%, as do 6-bit integers in groups of 128.
FLOAT8_EQUIVALENT = 6, 128


def infer_serving_limits(limits: Limits, checkpoint: Checkpoint) -> Limits:
    """Add the activation quantization that the engines of `checkpoint`'s format apply, unless `limits` declares one.

    The oracle reads a quantized checkpoint's own values, so `weight_bits` has no error left to allow.
    """
    schemes = {scheme for scheme in map(checkpoint.get_quantization, checkpoint.shapes) if scheme}
    limits = replace(limits, weight_bits=None) if schemes else limits
    activation_formats: list[tuple[int, int | None]] = []
    for scheme in schemes:
        if scheme.activation_bits is None:
            continue
        if checkpoint.format == "gguf":
            activation_formats.append((scheme.activation_bits, 32 if scheme.scheme in SMALL_BLOCK_SCHEMES else 256))
        else:
            activation_formats.append(
                FLOAT8_EQUIVALENT if scheme.scheme.endswith("fp8") else (scheme.activation_bits, None)
            )
    if limits.activation_bits or not activation_formats:
        return limits
    bits, group_size = min(activation_formats, key=lambda pair: (pair[0], -(pair[1] or float("inf"))))
    return replace(limits, activation_bits=bits, activation_group_size=group_size)
