"""transformers with torchao's int4 kernel for CPUs. `PARTS.quantize` tells the harness the quantized weights."""

import torch
import transformers_adapter
from torchao.prototype.quantization.int4 import Int4OpaqueTensor

from verify_llama import Limits, Parts

GROUP_SIZE = 32


def pack_weight(weight):
    return Int4OpaqueTensor.from_hp(weight, [1, GROUP_SIZE])


def quantize(name, weight):
    """The packed layout is opaque, so the kernel multiplies the identity matrix by the weight."""
    if "embed_tokens" in name:
        return None
    return torch.nn.functional.linear(torch.eye(weight.shape[1], dtype=weight.dtype), pack_weight(weight)).T


def load(case):
    model = transformers_adapter.load_model(case)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight = torch.nn.Parameter(pack_weight(module.weight.data), requires_grad=False)
    return transformers_adapter.build_forward(model)


LIMITS = Limits(weight_bits=4, multiple_of=GROUP_SIZE, head_dims=[32, 64, 128], stateful_dynamic_rope=True)
PARTS = Parts(quantize=quantize)
