"""Dequantizing readers for the Hugging Face checkpoints that have a quantization_config."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from llama_impl.checkpoint.files import TensorFile
from llama_impl.checkpoint.quantized.bitsandbytes import BitsAndBytesLayer
from llama_impl.checkpoint.quantized.compressed_tensors import CompressedTensorsLayer
from llama_impl.checkpoint.quantized.fp8 import FP8Layer
from llama_impl.checkpoint.quantized.gptq import AWQLayer, GPTQLayer
from llama_impl.checkpoint.quantized.layer import QuantizedLayer, require_object
from llama_impl.config import require_choice

LAYER_CLASSES: dict[str, type[QuantizedLayer]] = {
    "awq": AWQLayer,
    "bitsandbytes": BitsAndBytesLayer,
    "compressed-tensors": CompressedTensorsLayer,
    "fp8": FP8Layer,
    "gptq": GPTQLayer,
}
# These quantize activations or the KV cache at run time, and do not enter the weights.
RUNTIME_TENSOR = re.compile(r"\.((input|output|activation|q|k|v|kv)_scale|(input|output|k|v)_zero_point)$")


def read_quantization_config(raw_config: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return config.json's quantization_config. A variant without a reader is refused by its key."""
    for key in ("quantization", "compression_config"):  # MLX, and compressed-tensors before 0.7
        require_choice(key, raw_config.get(key), (None,))
    if raw_config.get("quantization_config") is None:
        return None
    settings = require_object("quantization_config", raw_config["quantization_config"])
    if settings.get("load_in_8bit") or settings.get("load_in_4bit"):
        settings = {"quant_method": "bitsandbytes"} | settings  # older files omit the key
    require_choice("quantization_config.quant_method", settings.get("quant_method"), tuple(LAYER_CLASSES))
    LAYER_CLASSES[settings["quant_method"]].validate_settings(settings)
    return settings


def merge_quantized_tensors(
    files: Mapping[str, TensorFile], settings: dict[str, Any], expected_names: Collection[str]
) -> dict[str, TensorFile]:
    """Replace the tensors of each quantized layer in `files` by one floating-point tensor, PREFIX.weight."""
    layer_class = LAYER_CLASSES[settings["quant_method"]]
    merged = {name: file for name, file in files.items() if not RUNTIME_TENSOR.search(name)}
    for name in files:
        if match := re.fullmatch(rf"(.*)\.(?:{layer_class.marker_pattern})", name):
            layer = layer_class(match[1], files, settings, files[name].path)
            for used_name in layer.used_names:
                merged.pop(used_name, None)
            merged[f"{match[1]}.weight"] = layer
            bias = f"{match[1]}.bias"
            if bias in merged and bias not in expected_names and not files[bias].read(bias).any():
                del merged[bias]  # AutoGPTQ stores a zero bias for a layer that has none
    return merged
