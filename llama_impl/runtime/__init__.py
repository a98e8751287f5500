"""Cached decoding, eager or compiled."""

from importlib.util import find_spec

from llama_impl.errors import InputError
from llama_impl.model import Transformer
from llama_impl.runtime.decoder import DecodeStep


def build_decode_step(model: Transformer, compile: bool | str) -> DecodeStep | None:
    """The step that `compile` selects: None for False, AOTInductor for True, and the Triton kernels for "triton"."""
    device_type = model.norm.weight.device.type
    if compile not in (False, True, "triton"):
        raise InputError(f"unsupported compile={compile!r}; supported values: False, True, 'triton'")
    if not compile:
        return None
    if compile == "triton":
        if not find_spec("triton"):
            raise InputError("compile='triton' requires the triton package")
        from llama_impl.runtime.triton_step import TritonStep

        return TritonStep(model)
    if device_type not in ("cpu", "cuda"):
        raise InputError(f"compile supports the devices cpu and cuda, not {device_type}")
    from llama_impl.runtime.compiled_step import CompiledStep

    return CompiledStep(model)
