"""LIMITS: what an adapter declares that its implementation cannot do."""

from collections.abc import Collection
from dataclasses import dataclass, fields

from llama_impl.config import DTYPES, require_size
from llama_impl.errors import InputError
from verify_llama.contract.features import parse_features

CAPABILITIES = ("rollback", "ragged_batches")  # the fields that add calls, where the others remove some
CACHE_DTYPES = (*DTYPES, "float8_e4m3fn", "float8_e5m2", "int8")


@dataclass(frozen=True, repr=False)
class Limits:
    """The harness adapts its probes to these limits, and reports what that leaves unchecked."""

    max_chunk: int | None = None  # tokens in one call
    max_batch: int | None = None
    max_len: int | None = None
    last_token_only: bool = False  # forward returns [batch, vocab] or [batch, 1, vocab]
    cache_dtype: str | None = None
    weight_bits: int | None = None
    unsupported: Collection[str] = ()  # from FEATURES and FEATURE_GROUPS
    head_dims: Collection[int] = ()  # the only head sizes that its kernels accept
    multiple_of: int = 1  # a factor of the hidden size, the FFN width and the vocabulary size
    stateful_dynamic_rope: bool = False  # frequencies scaled for a long input persist until a short input resets them
    logprobs: bool = False  # forward returns log-probabilities, or a pair of the top k ids and their log-probabilities
    rollback: bool = False  # start_pos may be below the cached length, which discards the later tokens
    ragged_batches: bool = False  # start_pos may be an array [batch], in which 0 restarts that row alone
    activation_bits: int | None = None  # the input of each weight matrix is quantized to integers of this width
    activation_group_size: int | None = None  # the channels that share a scale; by default, all of a token's

    def __post_init__(self) -> None:
        for name in ("max_chunk", "max_batch", "max_len", "multiple_of", "activation_group_size"):
            if getattr(self, name) is not None or name == "multiple_of":
                require_size(f"Limits.{name}", getattr(self, name))
        if self.weight_bits not in (None, *range(2, 17)):
            raise InputError(f"Limits.weight_bits must be from 2 to 16, got {self.weight_bits!r}")
        if self.activation_bits not in (None, *range(4, 17)):
            raise InputError(f"Limits.activation_bits must be from 4 to 16, got {self.activation_bits!r}")
        if self.activation_group_size and not self.activation_bits:
            raise InputError("Limits.activation_group_size requires activation_bits")
        if self.cache_dtype not in (None, *CACHE_DTYPES):
            raise InputError(f"Limits.cache_dtype must be one of {', '.join(CACHE_DTYPES)}, got {self.cache_dtype!r}")
        if any(require_size("Limits.head_dims", size) % 2 for size in self.head_dims):
            raise InputError(f"Limits.head_dims must be even, got {list(self.head_dims)}")
        object.__setattr__(self, "unsupported", parse_features("Limits.unsupported", self.unsupported))
        object.__setattr__(self, "head_dims", tuple(sorted(self.head_dims)))

    def __repr__(self) -> str:
        """The constructor call, without default values."""
        values = {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}
        arguments = (f"{name}={list(v) if isinstance(v, tuple) else v!r}" for name, v in values.items())
        return f"Limits({', '.join(arguments)})"
