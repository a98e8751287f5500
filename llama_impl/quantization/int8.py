"""Weight-only quantization: each row of a matrix is integers from -127 to 127, times one scale."""

import torch
from torch import Tensor, nn

from llama_impl.kernels import cpu

SCALE_DTYPE = torch.bfloat16  # float32's range, and the dtype that torch's int8 kernel requires


def quantize_weight(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The int8 values, and the scale of each row."""
    rows = rows.float()
    float32_scale = (rows.abs().amax(-1) / 127).clamp(min=torch.finfo(SCALE_DTYPE).tiny)
    scale = float32_scale.to(SCALE_DTYPE)  # changes it by at most 1/256, so 127 cannot become 128
    return (rows / scale.float()[:, None]).round_().to(torch.int8), scale


class _Int8Matrix(nn.Module):
    weight: Tensor
    weight_scale: Tensor

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.empty(height, width, dtype=torch.int8))
        self.register_buffer("weight_scale", torch.empty(height, dtype=SCALE_DTYPE))

    def dequantize_rows(self, index: Tensor | slice, dtype: torch.dtype) -> Tensor:
        # float16 is too narrow for the scale of a row of small weights.
        compute_dtype = torch.float32 if dtype == torch.float16 else dtype
        scale = self.weight_scale[index].unsqueeze(-1).to(compute_dtype)
        return self.weight[index].to(compute_dtype).mul_(scale).to(dtype)


class Embedding(_Int8Matrix):
    def __init__(self, vocab_size: int, hidden_size: int, dtype: torch.dtype) -> None:
        super().__init__(vocab_size, hidden_size)
        self.dtype = dtype

    def forward(self, tokens: Tensor) -> Tensor:
        return self.dequantize_rows(tokens, self.dtype)


class Linear(_Int8Matrix):
    def __init__(self, in_features: int, out_features: int, bias: bool) -> None:
        super().__init__(out_features, in_features)
        self.bias = nn.Parameter(torch.empty(out_features)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        height, width = self.weight.shape
        row_count = x.numel() // width
        if torch.compiler.is_compiling() and row_count <= cpu.MAX_GEMV_ROWS:
            y = (cpu.multiply_and_reduce(x, self.weight) * self.weight_scale).to(x.dtype)
        elif x.is_cpu and x.dtype == torch.bfloat16 and row_count <= 32 and width % 16 == 0:
            rows = x.reshape(row_count, width).contiguous()
            y = torch._weight_int8pack_mm(rows, self.weight, self.weight_scale).view(*x.shape[:-1], height)
        elif not x.is_cpu or self.weight.numel() <= cpu.TILE_ELEMENT_COUNT:
            y = cpu.linear(x, self.dequantize_rows(slice(None), x.dtype))
        else:
            tiles = cpu.split_row_tiles(self.weight)
            y = torch.cat([cpu.linear(x, self.dequantize_rows(tile, x.dtype)) for tile in tiles], -1)
        return y if self.bias is None else y + self.bias
