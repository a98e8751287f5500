"""Known faults of the residual connections and the layer order."""

from collections.abc import Callable
from typing import Any

import numpy as np

from oracles import Oracle, Positions
from verify_llama.diagnosis.fault_model import FitRange, KnownFault, Methods

RESIDUAL_FIX = "h = x + attention(norm(x)); out = h + ffn(norm(h))"


def patch_layer(forward: Callable[..., np.ndarray]) -> Methods:
    """A layer is `forward(x, attention, ffn, first norm, second norm)`."""

    def run_layer(
        o: Oracle, original: Any, v: None, index: int, x: np.ndarray, p: Positions, rows: Any, hook: Any
    ) -> Any:
        name = f"model.layers.{index}"
        output = forward(
            x,
            lambda x: o.attention(x, f"{name}.self_attn", p, slice(None)),
            lambda x: o.ffn(x, f"{name}.mlp"),
            lambda x: o.norm(x, f"{name}.input_layernorm"),
            lambda x: o.norm(x, f"{name}.post_attention_layernorm"),
        )
        return hook(f"layers.{index}.output", output[:, rows])

    return {"run_layer": run_layer}


def run_layer_in_lexical_order(o: Oracle, original: Any, v: None, index: int, *rest: Any) -> np.ndarray:
    return original(sorted(range(o.config.num_hidden_layers), key=str)[index], *rest)


# fmt: off
FAULTS = [
    KnownFault("residual-lost", "residual", "there is no residual connection around {value}", RESIDUAL_FIX,
        {"add_residual": lambda o, original, v, x, update, sublayer:
            update if sublayer in v else original(x, update, sublayer)},
        values=("attention", "the ffn", "attention or the ffn")),
    KnownFault("post-norm", "residual", "it normalizes after each sublayer, not before", RESIDUAL_FIX,
        patch_layer(lambda x, attend, ffn, n1, n2: n2((h := n1(x + attend(x))) + ffn(h)))),
    KnownFault("residual-normed", "residual", "the residual connection starts after the norm", RESIDUAL_FIX,
        patch_layer(lambda x, attend, ffn, n1, n2: (h := n2(n1(x) + attend(n1(x)))) + ffn(h))),
    KnownFault("residual-parallel", "residual", "the FFN reads the layer's input, without attention's output",
        RESIDUAL_FIX, patch_layer(lambda x, attend, ffn, n1, n2: x + attend(n1(x)) + ffn(n2(x)))),
    KnownFault("residual-stale", "residual", "the FFN's output is added to the layer's input", RESIDUAL_FIX,
        patch_layer(lambda x, attend, ffn, n1, n2: x + ffn(n2(x + attend(n1(x)))))),
    KnownFault("residual-update-scale", "residual", "both sublayers' outputs are multiplied by {value:g}", RESIDUAL_FIX,
        {"add_residual": lambda o, original, v, x, update, sublayer: original(x, v * update, sublayer)},
        values=FitRange()),
    KnownFault("residual-stream-scale", "residual", "the residual is multiplied by {value:g} at each sublayer",
        RESIDUAL_FIX, {"add_residual": lambda o, original, v, x, update, sublayer: original(v * x, update, sublayer)},
        values=FitRange()),
    KnownFault("layer-skipped", "residual", "the layer is skipped", "run every layer",
        patch_layer(lambda x, *sublayers: x)),
    KnownFault("layers-sorted-as-text", "residual", "layers run in the order 0, 1, 10, 11, ..., 2",
        "sort layers by number", {"run_layer": run_layer_in_lexical_order}),
]
# fmt: on
