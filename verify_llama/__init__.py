"""Reports whether a LLaMA implementation is correct, where and why it is wrong, and whether it got slower."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llama_impl.errors import InputError
    from verify_llama.contract.case import Case
    from verify_llama.contract.limits import Limits
    from verify_llama.contract.parts import Parts
    from verify_llama.report.model import Finding, Report
    from verify_llama.runner import assert_conforms, check
    from verify_llama.version import __version__ as __version__

__all__ = ["Case", "Finding", "InputError", "Limits", "Parts", "Report", "assert_conforms", "check"]

# Imported on first use, since `--help` and every pytest run that loads the plugin import this module.
_LAZY_MODULES = {
    "InputError": "llama_impl.errors",
    "Case": "verify_llama.contract.case",
    "Limits": "verify_llama.contract.limits",
    "Parts": "verify_llama.contract.parts",
    "Finding": "verify_llama.report.model",
    "Report": "verify_llama.report.model",
    "assert_conforms": "verify_llama.runner",
    "check": "verify_llama.runner",
    "__version__": "verify_llama.version",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name]), name)
