"""Regenerates tests/stored/quantized-layers.safetensors: layers that each format's library packs and dequantizes.

pip install --no-deps --target LIBRARIES accelerate auto-round==0.17.0 autoawq==0.2.9 bitsandbytes==0.51.0 \
    compressed-tensors==0.21.0 loguru py-cpuinfo pydantic
PYTHONPATH=LIBRARIES python tests/checkpoint/generate_quantized_layers.py
"""

import importlib.util
import json
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from safetensors.torch import save_file

OUTPUT_PATH = Path(__file__).parents[1] / "stored/quantized-layers.safetensors"
ROW_STRIDE = 5  # only these rows of the dequantized weight are stored


def sample_weight(row_count=32, column_count=64, dtype=torch.float32):
    return (torch.randn(row_count, column_count) * (0.5 + torch.rand(row_count, 1)) / 8).to(dtype)


def build_linear(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


def compute_group_parameters(weight, bits, group_size):
    groups = weight.float().unflatten(1, (-1, group_size))
    scales = ((groups.amax(-1) - groups.amin(-1)) / (2**bits - 1)).half()
    return scales, (-groups.amin(-1) / scales).round()


def pack_bitsandbytes_4bit(quant_type, shape, dtype, nested=False, storage=torch.uint8):
    from bitsandbytes import functional

    options = {"quant_type": quant_type, "compress_statistics": nested, "quant_storage": storage}
    packed, state = functional.quantize_4bit(sample_weight(*shape, dtype), **options)
    tensors = {"weight": packed} | {f"weight.{key}": value for key, value in state.as_dict(packed=True).items()}
    config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": quant_type}
    return config, tensors, functional.dequantize_4bit(packed, state)


def pack_bitsandbytes_int8():
    import bitsandbytes

    layer = bitsandbytes.nn.Linear8bitLt(64, 32, bias=False, has_fp16_weights=False)
    layer.load_state_dict({"weight": sample_weight()})
    tensors = layer.to("cpu").state_dict()
    expected = bitsandbytes.functional.int8_vectorwise_dequant(tensors["weight"], tensors["SCB"])
    return {"quant_method": "bitsandbytes", "load_in_8bit": True}, tensors, expected


def pack_compressed_tensors(format_name, shape=(32, 64), activations=None, **weight_options):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    weight, arguments = sample_weight(*shape), QuantizationArgs(**weight_options)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments, input_activations=activations)
    block_shapes = {"tensor": shape, "channel": (1, shape[1]), "group": (1, arguments.group_size)}
    block_shape = block_shapes.get(weight_options["strategy"], arguments.block_structure)
    minima, maxima = (sign * torch.max_pool2d(sign * weight[None], block_shape, ceil_mode=True)[0] for sign in (-1, 1))
    if weight_options["strategy"] == "tensor":
        minima, maxima = minima[0], maxima[0]
    scales, zero_points = calculate_qparams(minima, maxima, arguments)
    compressor = BaseCompressor.get_value_from_registry(format_name)
    tensors = compressor.compress({"weight": weight, "weight_scale": scales, "weight_zero_point": zero_points}, scheme)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=format_name, quantization_status="compressed")
    return config.model_dump(mode="json"), tensors, compressor.decompress(tensors, scheme)["weight"]


def pack_fp8(block_shape, scale_format="float"):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block_shape, scale_fmt=scale_format)
    quantizer = SimpleNamespace(quantization_config=config)
    tensors = Fp8Quantize(quantizer).convert({"layer.weight": sample_weight()})
    tensors = {key.removeprefix("layer."): value for key, value in tensors.items()}
    return config.to_dict(), tensors, Fp8Dequantize(quantizer).convert(tensors)["weight"]


def pack_gptq(bits, group_size=32, desc_act=False, checkpoint_format="gptq"):
    sys.modules["datasets"] = MagicMock(__spec__=ModuleSpec("datasets", None))  # imported for calibration only
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    module = qlinear_torch_zp if checkpoint_format == "gptq" else qlinear_torch
    layer, weight = module.QuantLinear(bits, group_size, 64, 32, bias=False, g_idx=desc_act), sample_weight()
    layer.pack(build_linear(weight), *compute_group_parameters(weight, bits, layer.group_size), device="cpu")
    if desc_act:
        layer.g_idx = layer.g_idx[torch.randperm(64)]
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": False}
    return config | {"checkpoint_format": checkpoint_format}, layer.state_dict(), layer(torch.eye(64).half()).T


def pack_awq():
    # The package's __init__ imports every model, which needs transformers 4.
    sys.modules["awq"] = importlib.util.module_from_spec(importlib.util.find_spec("awq"))
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    weight = sample_weight()
    scales, zero_points = compute_group_parameters(weight, 4, 16)
    layer = WQLinear_GEMM.from_linear(build_linear(weight), 4, 16, scales=scales.T, zeros=zero_points.T)
    config = {"quant_method": "awq", "bits": 4, "group_size": 16, "zero_point": True, "version": "gemm"}
    return config, layer.state_dict(), dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, 16).T


def pack_layers():
    pack, grouped = pack_compressed_tensors, {"strategy": "group", "group_size": 16}
    int8, fp8 = {"num_bits": 8, "type": "int"}, {"num_bits": 8, "type": "float"}
    by_token = {"strategy": "token", "dynamic": True}
    return {
        "awq": pack_awq(),
        "bitsandbytes-nf4": pack_bitsandbytes_4bit("nf4", (33, 45), torch.float32),
        "bitsandbytes-fp4": pack_bitsandbytes_4bit("fp4", (32, 64), torch.float16, storage=torch.bfloat16),
        "bitsandbytes-nf4-nested": pack_bitsandbytes_4bit("nf4", (266, 64), torch.bfloat16, nested=True),
        "bitsandbytes-int8": pack_bitsandbytes_int8(),
        "compressed-int4": pack("pack-quantized", num_bits=4, **grouped),
        "compressed-int4-asymmetric": pack("pack-quantized", (21, 64), num_bits=4, symmetric=False, **grouped),
        "compressed-int3-asymmetric": pack("pack-quantized", (21, 45), num_bits=3, symmetric=False, strategy="channel"),
        "compressed-int8-packed": pack("pack-quantized", (16, 32), num_bits=8, strategy="channel"),
        "compressed-int8": pack(
            "int-quantized", (16, 32), int8 | by_token, **int8, symmetric=False, strategy="channel"
        ),
        "compressed-fp8-tensor": pack("float-quantized", (16, 32), fp8 | by_token, **fp8, strategy="tensor"),
        "compressed-fp8-channel": pack("float-quantized", (16, 32), fp8 | by_token, **fp8, strategy="channel"),
        "compressed-fp8-block": pack("naive-quantized", (32, 32), **fp8, strategy="block", block_structure=[8, 16]),
        "fp8-block": pack_fp8((8, 16)),
        "fp8-tensor": pack_fp8(None),
        "fp8-ue8m0": pack_fp8((8, 16), "ue8m0"),
        **{f"gptq-{bits}": pack_gptq(bits) for bits in (2, 3, 4)},
        "gptq-8-channel": pack_gptq(8, group_size=-1),
        "gptq-4-desc-act": pack_gptq(4, group_size=16, desc_act=True),
        "gptq-4-v2": pack_gptq(4, checkpoint_format="gptq_v2"),
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    stored_tensors, metadata = {}, {}
    for variant, (config, tensors, expected) in pack_layers().items():
        metadata[variant] = json.dumps({"config": config, "shape": expected.shape, "row_stride": ROW_STRIDE})
        for suffix, values in (tensors | {"expected": expected[::ROW_STRIDE]}).items():
            stored_tensors[f"{variant}/{suffix}"] = values.detach().clone(memory_format=torch.contiguous_format)
    save_file(stored_tensors, OUTPUT_PATH, metadata)
