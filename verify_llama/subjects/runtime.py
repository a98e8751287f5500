"""The state of a subject in the process where it runs: its loaded model and that model's temporary files."""

import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llama_impl.checkpoint import Checkpoint
from verify_llama.contract.case import Case
from verify_llama.contract.features import get_optional_features
from verify_llama.contract.requests import ModelSpec
from verify_llama.io import translate_write_errors
from verify_llama.subjects.discovery import SubjectDefinition
from verify_llama.subjects.driver import ForwardModel, bind_forward
from verify_llama.subjects.errors import mark_errors_optional

# The keys of Meta's original params.json. `Case.meta_params` adds others only for an optional feature.
_BASE_META_KEYS = {"dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "multiple_of", "ffn_dim_multiplier"}
_BASE_META_KEYS |= {"norm_eps", "rope_theta"}


@dataclass
class SubjectRuntime:
    definition: SubjectDefinition
    device: str
    temporary_directory: str | None = None
    heartbeat: Callable[[], None] = lambda: None  # called before each call into the subject
    _loaded: tuple[int | None, Case, ForwardModel] | None = None
    _cleanup: ExitStack = field(default_factory=ExitStack)

    @contextmanager
    def open_case(self, checkpoint: Checkpoint, dtype: str, max_batch: int, max_len: int) -> Iterator[Case]:
        with translate_write_errors("the temporary directory"):
            directory = tempfile.TemporaryDirectory(dir=self.temporary_directory, ignore_cleanup_errors=True)
        with directory:
            case = Case(checkpoint, dtype, self.device, max_batch, max_len, Path(directory.name))
            try:
                yield case
            finally:
                if case.write_error:  # replaces whatever the subject raised because of it
                    raise case.write_error

    @contextmanager
    def open_model(self, spec: ModelSpec) -> Iterator[tuple[Case, ForwardModel]]:
        """Load a model. If `spec.key` is set, it stays loaded until another model is requested."""
        keep_loaded = False
        try:
            if self._loaded is None or self._loaded[0] != spec.key:
                self.unload_model()
                self._cleanup.enter_context(restore_default_dtype())
                case = self._cleanup.enter_context(
                    self.open_case(spec.checkpoint, spec.dtype, spec.max_batch, spec.max_len)
                )
                with disable_gradients():
                    self._loaded = spec.key, case, self._load_model(case, spec.padded)
            keep_loaded = spec.key is not None and not self._loaded[1].write_error
            with disable_gradients():  # entered again, since `load` may be what imports torch
                yield self._loaded[1:]
        finally:
            if not keep_loaded:
                self.unload_model()

    def unload_model(self) -> None:
        self._loaded = None
        self._cleanup.close()

    def _load_model(self, case: Case, padded: bool) -> ForwardModel:
        load = self.definition.parts.padded if padded else self.definition.load
        assert load is not None
        self.heartbeat()
        with mark_errors_optional(bool(get_optional_features(case.config))):
            try:
                forward = load(case)
            except TypeError as error:
                key = re.search(r"unexpected keyword argument '(\w+)'", str(error))
                if key and key[1] in case.meta_params().keys() - _BASE_META_KEYS:
                    raise NotImplementedError(f"it takes no {key[1]} argument") from None
                raise
        if padded and callable(forward):
            return ForwardModel(forward, "cache" not in self.definition.limits.unsupported)
        return bind_forward(forward, self.definition.limits)


def restore_default_dtype() -> AbstractContextManager[Any]:
    """Some implementations set torch's default dtype while they load, which must not affect the next case."""
    torch = sys.modules.get("torch")
    original_dtype = torch.get_default_dtype() if torch else None

    def set_original_dtype() -> None:
        if torch := sys.modules.get("torch"):
            torch.set_default_dtype(original_dtype or torch.float32)

    # Not a generator: the garbage collector would run its `finally`, possibly while another model is being built.
    stack = ExitStack()
    stack.callback(set_original_dtype)
    return stack


def disable_gradients() -> AbstractContextManager[Any]:
    return sys.modules["torch"].no_grad() if "torch" in sys.modules else nullcontext()
