"""The ops that an adapter may offer in PARTS: one record for each, and a call of one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from llama_impl.checkpoint import Checkpoint
from llama_impl.checkpoint.tensors import HEAD, convert_half_split_to_interleaved, convert_interleaved_to_half_split
from llama_impl.config import Config
from verify_llama.contract.parts import Parts

NORM, MLP = "model.norm", "model.layers.0.mlp"
INT32_LIMIT = 2**31
TILED_TENSOR_COUNT = 5  # large tensors that a tiled call must have memory for: q, k, v, the output and a temporary
COPIES_PER_CHUNK = 256
Convert = Callable[[np.ndarray], Any]
Collect = Callable[[Any, tuple[int, ...]], np.ndarray]


@dataclass(frozen=True)
class OpSpec:
    name: str  # its field in Parts
    component: str
    # In the order of the call: inputs, weights under their checkpoint names, then values that the call derives.
    arguments: tuple[str, ...]
    # The shapes of the inputs and weights for one sequence of a given token count.
    get_shapes: Callable[[Config, int], dict[str, tuple[int, ...]]]
    # The oracle function: (oracle, positions from 0 to the last token, *inputs).
    compute: Callable[..., np.ndarray]
    # Its backward pass, after `compute`: (oracle, positions, upstream gradient, *inputs) to the inputs' gradients.
    differentiate: Callable[..., Sequence[np.ndarray]]

    @property
    def input_names(self) -> tuple[str, ...]:
        """The names of `OpCall.inputs`, followed by those of the derived values."""
        return tuple(name for name in self.arguments if name not in self.weight_names)

    @property
    def weight_names(self) -> tuple[str, ...]:
        return tuple(name for name in self.arguments if name.endswith(".weight"))


def _get_swiglu_shapes(config: Config, token_count: int) -> dict[str, tuple[int, ...]]:
    hidden, inner = config.hidden_size, config.intermediate_size
    weights = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    return {"x": (1, token_count, hidden)} | {f"{MLP}.{name}_proj.weight": shape for name, shape in weights.items()}


def _get_attention_shapes(config: Config, token_count: int) -> dict[str, tuple[int, ...]]:
    heads = {"q": config.num_attention_heads, "k": config.num_key_value_heads, "v": config.num_key_value_heads}
    return {name: (1, head_count, token_count, config.head_dim) for name, head_count in heads.items()}


OP_SPECS = {
    spec.name: spec
    for spec in (
        OpSpec(
            "norm",
            "norm",
            ("x", f"{NORM}.weight", "eps"),
            lambda config, count: {"x": (1, count, config.hidden_size), f"{NORM}.weight": (config.hidden_size,)},
            lambda oracle, positions, x: oracle.norm(x, NORM),
            lambda oracle, positions, gradient, x: [oracle.backward_norm(gradient, NORM)],
        ),
        OpSpec(
            "rope",
            "rope",
            ("x", "positions", "config"),
            lambda config, count: {"x": (1, config.num_attention_heads, count, config.head_dim)},
            lambda oracle, positions, x: oracle.rope(x, positions[-x.shape[2] :]),
            lambda oracle, positions, gradient, x: [oracle.backward_rope(gradient, positions[-x.shape[2] :])],
        ),
        OpSpec(
            "attention",
            "attention",
            ("q", "k", "v", "window"),
            _get_attention_shapes,
            lambda oracle, positions, q, k, v: oracle.attend(q, k, v, positions[-q.shape[2] :], positions),
            lambda oracle, positions, gradient, q, k, v: oracle.backward_attend(gradient),
        ),
        OpSpec(
            "swiglu",
            "ffn",
            ("x", *(f"{MLP}.{name}_proj.weight" for name in ("gate", "up", "down"))),
            _get_swiglu_shapes,
            lambda oracle, positions, x: oracle.ffn(x, MLP),
            lambda oracle, positions, gradient, x: [oracle.backward_ffn(gradient, MLP)],
        ),
    )
}


def _differentiate_linear_loss(
    oracle: Any, positions: Any, gradient: np.ndarray, x: np.ndarray, labels: np.ndarray
) -> list[np.ndarray]:
    logits = oracle.saved["lm_head.output"]
    return [oracle.backward_linear(oracle.backward_cross_entropy(gradient, logits, labels), "lm_head")]


# The ops that only training uses.
LOSS_SPECS = {
    spec.name: spec
    for spec in (
        OpSpec(
            "cross_entropy",
            "loss",
            ("logits", "labels"),
            lambda config, count: {"logits": (count, config.vocab_size)},
            lambda oracle, positions, logits, labels: oracle.cross_entropy(logits, labels),
            lambda oracle, positions, gradient, *inputs: [oracle.backward_cross_entropy(gradient, *inputs)],
        ),
        OpSpec(
            "linear_cross_entropy",
            "loss",
            ("x", HEAD, "labels"),
            lambda config, count: {"x": (count, config.hidden_size), HEAD: (config.vocab_size, config.hidden_size)},
            lambda oracle, positions, x, labels: oracle.cross_entropy(oracle.linear(x, "lm_head"), labels),
            _differentiate_linear_loss,
        ),
    )
}


@dataclass(frozen=True, eq=False)
class OpCall:
    op: str  # a key of OP_SPECS or LOSS_SPECS
    inputs: tuple[np.ndarray, ...]  # RoPE's is in the half-split layout
    start_pos: int = 0  # RoPE's first position

    @property
    def spec(self) -> OpSpec:
        return (OP_SPECS | LOSS_SPECS)[self.op]

    @property
    def chunk_sizes(self) -> tuple[int, int]:
        """The number of tokens before the call, and in it."""
        token_count = self.inputs[0].shape[-2]
        return self.start_pos + self.inputs[-1].shape[-2] - token_count, token_count

    def get_axes(self) -> dict[str, np.ndarray]:
        """Each output row's position, and its head if it has one."""
        _, *head, position = np.indices(self.inputs[0].shape[:-1]).reshape(self.inputs[0].ndim - 1, -1)
        return {"position": self.start_pos + position} | ({"head": head[0]} if head else {})

    def build_arguments(self, checkpoint: Checkpoint, convert: Convert, rope_layout: str = "hf") -> list[Any]:
        """The op's positional arguments; `convert` is applied to each array."""
        spec, config = self.spec, Config(**checkpoint.config)
        values: dict[str, Any] = {
            "eps": config.rms_norm_eps,
            "positions": self.start_pos + np.arange(self.inputs[0].shape[-2]),
            "config": config,
            "window": config.sliding_window,
            **{name: checkpoint.read(name) for name in spec.weight_names},
            **dict(zip(spec.input_names, self.inputs, strict=False)),
        }
        if self.op == "rope" and rope_layout == "meta":
            values["x"] = convert_half_split_to_interleaved(values["x"].T, config.head_dim).T
        arguments = (values[name] for name in spec.arguments)
        return [convert(value) if isinstance(value, np.ndarray) else value for value in arguments]

    def run(self, parts: Parts, checkpoint: Checkpoint, convert: Convert, collect: Collect) -> np.ndarray:
        """The subject's output, as [rows, width] in the oracle's layout."""
        arguments = self.build_arguments(checkpoint, convert, parts.rope_layout)
        output = collect(self._call(getattr(parts, self.op), arguments), self.inputs[0].shape)
        if self.op == "rope" and parts.rope_layout == "meta":
            output = convert_interleaved_to_half_split(output.T, checkpoint.config.head_dim).T
        return output.reshape(-1, output.shape[-1])

    def _call(self, function: Callable[..., Any], arguments: list[Any]) -> Any:
        return function(*arguments)


@dataclass(frozen=True, eq=False)
class TiledOpCall(OpCall):
    """A call whose batch is tiled on the device until its largest input has more than `min_element_count` elements.

    `inputs` hold two copies of one tile. The output is that of the first copy and of the copy that differs most from
    it, so the oracle judges a small call.
    """

    min_element_count: int = INT32_LIMIT

    def _call(self, function: Callable[..., Any], arguments: list[Any]) -> Any:
        if isinstance(arguments[0], np.ndarray):
            raise NotImplementedError("tiling on the device needs torch tensors, but PARTS sets numpy")
        import torch

        if arguments[0].is_cuda:
            torch.cuda.empty_cache()
            required_bytes = TILED_TENSOR_COUNT * self.min_element_count * arguments[0].element_size()
            if (free_bytes := torch.cuda.mem_get_info(arguments[0].device)[0]) < required_bytes:
                raise NotImplementedError(f"needs {required_bytes >> 30} GiB of free memory, found {free_bytes >> 30}")
        elif self.min_element_count >= INT32_LIMIT:
            raise NotImplementedError("needs a CUDA device")
        try:
            return self._call_tiled(function, arguments)
        except torch.cuda.OutOfMemoryError:
            raise NotImplementedError("the device ran out of memory") from None

    def _call_tiled(self, function: Callable[..., Any], arguments: list[Any]) -> Any:
        import torch

        tiles = [values[: len(values) // 2] for values in arguments[: len(self.inputs)]]
        copy_count = self.min_element_count // max(tile.numel() for tile in tiles) + 2
        tiled = [tile.repeat(copy_count, *[1] * (tile.ndim - 1)) for tile in tiles]
        copies = function(*tiled, *arguments[len(tiles) :]).unflatten(0, (copy_count, -1))
        differences = [(chunk - copies[0]).abs().flatten(1).amax(1) for chunk in copies.split(COPIES_PER_CHUNK)]
        return torch.cat([copies[0], copies[int(torch.cat(differences).argmax())]])  # argmax ranks NaN highest
