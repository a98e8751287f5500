"""Liger Kernel's ops, forward and backward.

verify-llama check --impl examples/liger_kernel_adapter.py --gradients --device cuda --dtype bfloat16
TRITON_INTERPRET=1 verify-llama check --impl examples/liger_kernel_adapter.py --gradients
"""

import os

import torch
import triton.language as tl
from torch.nn import functional as F
from triton.language.extra import libdevice

import verify_llama
from llama_impl.model import rope_rotation

if os.environ.get("TRITON_INTERPRET") == "1":
    from triton.runtime import interpreter

    # Unlike the compiler, the interpreter has no libdevice, and passes float arguments as Python floats.
    libdevice.rsqrt = lambda x: tl.rsqrt(x)
    convert_argument = interpreter._implicit_cvt
    interpreter._implicit_cvt = lambda x: tl.full((), x, tl.float32) if isinstance(x, float) else convert_argument(x)

from liger_kernel import ops


def rope(x, positions, config):
    cos, sin = (torch.cat([half[0], half[0]], -1).to(x.dtype) for half in rope_rotation(config, positions[None]))
    # One kernel rotates queries and keys in place. Each receives some of the heads, so both outputs are checked.
    q, k = (heads.clone() for heads in x.tensor_split(2, 1))
    return torch.cat(ops.LigerRopeFunction.apply(q, k, cos, sin), 1)


def swiglu(x, gate, up, down):
    return F.linear(ops.LigerSiLUMulFunction.apply(F.linear(x, gate), F.linear(x, up)), down)


PARTS = verify_llama.Parts(
    norm=ops.LigerRMSNormFunction.apply,
    rope=rope,
    swiglu=swiglu,
    cross_entropy=lambda logits, labels: ops.LigerCrossEntropyFunction.apply(logits, labels, None)[0],
    linear_cross_entropy=lambda *arguments: ops.LigerFusedLinearCrossEntropyFunction.apply(*arguments)[0],
)
