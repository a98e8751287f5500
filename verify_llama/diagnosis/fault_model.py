"""The record of a known fault, and the oracle that has it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from llama_impl.checkpoint import Checkpoint
from llama_impl.config import Config
from llama_impl.errors import InputError
from oracles import Oracle, Rounding
from verify_llama.numerics.reference import create_oracle

Methods = dict[str, Callable[..., Any]]


@dataclass(frozen=True)
class FitRange:
    """A positive value to fit, from `center / span` to `center * span`."""

    center: float = 1.0
    span: float = 10.0


@dataclass(frozen=True, eq=False)
class KnownFault:
    """`methods` replace the oracle's. Each is called as (oracle, original method, value, *its arguments)."""

    name: str
    block: str
    message_template: str  # may refer to {value} and {config}
    fix: str
    methods: Methods = field(default_factory=dict)
    config: Callable[[Config, Any], dict[str, Any]] | None = None  # the config fields that the subject has wrong
    values: FitRange | Sequence[Any] = (None,)
    applies_to: Callable[[Config], Any] = lambda config: True  # the configs on which the fault is defined

    def __post_init__(self) -> None:
        if unknown := [name for name in self.methods if not hasattr(Oracle, name)]:
            raise ValueError(f"fault {self.name!r} replaces {unknown}, but Oracle has no such method")


@dataclass(frozen=True)
class OutputFault:
    """A known fault of a sampler or a tokenizer; `apply` computes the faulty output."""

    name: str
    description: str
    fix: str
    apply: Callable[..., Any]


@dataclass(frozen=True)
class FaultHypothesis:
    fault: KnownFault
    value: Any = None
    layer: int | None = None  # the one layer that has the fault; -1 is the last

    def format_message(self, config: Config) -> str:
        return self.fault.message_template.format(value=self.value, config=config)


def build_faulty_oracle(hypotheses: Sequence[FaultHypothesis], checkpoint: Checkpoint, rounding: Rounding) -> Oracle:
    def build_layer_oracle(layer: int | None) -> Oracle:
        oracle, last_layer = create_oracle(checkpoint, rounding), checkpoint.config.num_hidden_layers - 1
        for hypothesis in hypotheses:
            fault = hypothesis.fault
            in_layer = (last_layer if hypothesis.layer == -1 else hypothesis.layer) in (None, layer)
            if not (in_layer and fault.applies_to(checkpoint.config) and fault.applies_to(oracle.config)):
                continue
            if fault.config:
                with suppress(InputError):  # a value outside the config's range cannot be the cause
                    oracle.config = replace(oracle.config, **fault.config(oracle.config, hypothesis.value))
            for name, method in fault.methods.items():
                setattr(oracle, name, partial(method, oracle, getattr(oracle, name), hypothesis.value))
        return oracle

    oracle = build_layer_oracle(None)
    if any(hypothesis.layer is not None for hypothesis in hypotheses):
        oracle.run_layer = lambda index, *rest: build_layer_oracle(index).run_layer(index, *rest)  # type: ignore[method-assign]
    return oracle
