"""llama_impl, sharded from outside by torch.distributed's tensor parallelism. Run it under torchrun."""

import os
from dataclasses import replace
from functools import cache

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from llama_impl.model import Transformer

RANK_COUNT = int(os.environ["WORLD_SIZE"])
# Each rank holds some heads or FFN units. A row-wise layer ends with the all-reduce that sums the partial outputs.
ATTENTION = {f"{x}_proj": ColwiseParallel() for x in "qkv"} | {"o_proj": RowwiseParallel()}
FFN = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}


@cache
def get_mesh(device):
    return init_device_mesh(torch.device(device).type, (RANK_COUNT,))


def load(case, ffn_plan=FFN):
    config, mesh, device = case.config, get_mesh(case.device), torch.device(case.device)
    model = Transformer(config).to(device, getattr(torch, case.dtype))
    model.load_state_dict({name.removeprefix("model."): w for name, w in case.weights("hf").items()})
    # A sublayer that does not divide evenly is replicated on every rank.
    if config.intermediate_size % RANK_COUNT == 0:
        for layer in model.layers:
            parallelize_module(layer.mlp, mesh, ffn_plan)
    if config.num_key_value_heads % RANK_COUNT == 0:
        for layer in model.layers:
            parallelize_module(layer.self_attn, mesh, ATTENTION)
        model.config = replace(config, num_key_value_heads=config.num_key_value_heads // RANK_COUNT)  # for the cache
    kv_cache = []

    def forward(tokens, start_pos):
        if start_pos == 0:
            kv_cache[:] = model.new_cache(len(tokens), case.max_len)
        return model(torch.from_numpy(tokens).to(device), start_pos, kv_cache)

    return forward


def missing_all_reduce(case):
    """A fault to try: each rank keeps its partial FFN output."""
    return load(case, FFN | {"down_proj": RowwiseParallel(output_layouts=Partial())})
