"""transformers with bitsandbytes' NF4 layers. `PARTS.quantize` tells the harness the quantized weights."""

import bitsandbytes as bnb
import torch
import transformers_adapter

from verify_llama import Limits, Parts


def pack_weight(weight):
    return bnb.nn.Params4bit(weight, requires_grad=False, quant_type="nf4").to(weight.device)


def quantize(name, weight):
    if not name.startswith("model.layers."):  # the embedding and the head keep their weights
        return None
    packed = pack_weight(weight)
    return bnb.functional.dequantize_4bit(packed.data, packed.quant_state)


def load(case):
    model = transformers_adapter.load_model(case)
    for name, module in list(model.model.layers.named_modules()):
        if isinstance(module, torch.nn.Linear):
            layer = bnb.nn.Linear4bit(module.in_features, module.out_features, False, quant_type="nf4", device="meta")
            layer.weight, layer.bias = pack_weight(module.weight.data), module.bias
            model.model.layers.set_submodule(name, layer.eval())
    return transformers_adapter.build_forward(model)


LIMITS = Limits(weight_bits=4, stateful_dynamic_rope=True)
PARTS = Parts(quantize=quantize)
