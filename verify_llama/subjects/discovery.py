"""Translates `--impl`, a function or a module into a SubjectDefinition."""

import importlib
import importlib.util
import inspect
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from llama_impl.errors import InputError
from verify_llama.contract.limits import Limits
from verify_llama.contract.parts import Parts

# Each of these modules has SUBJECTS, a SubjectDefinition for each NAME that `--impl` may append.
BUILTIN_MODULES = {name: f"verify_llama.subjects.builtin.{name}" for name in ("llama_impl", "transformers")}
_ROOT = Path(__file__).parents[2]
_LIBRARY_PREFIXES = ("<", sysconfig.get_path("stdlib"), str(_ROOT / "verify_llama"), str(_ROOT / "llama_impl"))
_previous_adapter: dict[Path, set[str]] = {}  # its directory, and the modules that were imported before it


@dataclass(frozen=True)
class SubjectDefinition:
    """Everything that the harness knows about a subject before it runs."""

    load: Callable[..., Any] | None
    limits: Limits = field(default_factory=Limits)
    parts: Parts = field(default_factory=Parts)
    probe_filter: tuple[str, ...] = ()  # the only probes to run, for a subject that is too slow to load for each
    timeout_seconds: float | None = None  # replaces the default timeout of one call
    selects_device: bool = False  # it is known to honor `case.device`, so CUDA is the default where available
    name: str = "subject"
    spec: str | None = None  # the value of `--impl` that selects it


def is_model_object(source: Any) -> bool:
    """Whether `source` is an object to read weights from, and not any of the ways to name an adapter."""
    if source is None or isinstance(source, str | os.PathLike | ModuleType | SubjectDefinition | type):
        return False
    is_library_object = type(source).__module__.startswith("transformers.")  # a pipeline or a tokenizer is callable
    return hasattr(source, "named_parameters") or is_library_object or not callable(source)


def resolve_subject(source: Any, limits: Limits | None = None, parts: Parts | None = None) -> SubjectDefinition:
    """`limits` and `parts` override LIMITS and PARTS, which are attributes of `load` or else of its module."""
    if isinstance(source, SubjectDefinition):
        subject = source
    elif isinstance(source, str):
        subject = replace(_read_definition(*_import_adapter(source)), name=source, spec=source)
        subject = replace(subject, selects_device=source.partition(":")[0] in BUILTIN_MODULES)
    else:
        module, spec = inspect.getmodule(source) if source else None, _get_spec(source)
        load = getattr(source, "load", None) if source is module else source
        name = spec or getattr(source, "__name__", "subject")
        subject = replace(_read_definition(module, load), name=name, spec=spec)
    subject = replace(subject, limits=limits or subject.limits, parts=parts or subject.parts)
    if not isinstance(subject.limits, Limits) or not isinstance(subject.parts, Parts):
        raise InputError(f"{subject.name}: LIMITS must be a verify_llama.Limits and PARTS a verify_llama.Parts")
    if not callable(subject.load) and not subject.parts.defined_names:
        raise InputError(f"{subject.name}: has neither load(case) nor PARTS")
    return subject


def _read_definition(module: ModuleType | None, load: Any) -> SubjectDefinition:
    if module and module.__name__ in BUILTIN_MODULES.values():
        for subject in module.SUBJECTS.values():
            if subject.load is load:
                return subject
    limits = getattr(load, "LIMITS", None) or getattr(module, "LIMITS", Limits())
    return SubjectDefinition(load, limits, getattr(load, "PARTS", None) or getattr(module, "PARTS", Parts()))


def _import_adapter(spec: str) -> tuple[ModuleType, Callable[..., Any] | None]:
    """Return the module, and its `load` function if it has one."""
    location, _, name = spec.rpartition(":")
    if not location or not name.isidentifier():
        location, name = spec, ""
    try:
        module = _import_module(BUILTIN_MODULES.get(location, location))
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # a module that calls sys.exit must not set the harness's exit status
        frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(_LIBRARY_PREFIXES)]
        origin = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
        raise InputError(f"{location}: cannot be imported: {type(error).__name__}: {error}{origin}") from None
    if location in BUILTIN_MODULES:
        if (name or "load") not in module.SUBJECTS:
            raise InputError(f"{spec}: no such built-in subject; choose NAME from {', '.join(module.SUBJECTS)}")
        return module, module.SUBJECTS[name or "load"].load
    for misspelled, kind in (("limits", Limits), ("parts", Parts)):
        if isinstance(getattr(module, misspelled, None), kind) and not hasattr(module, misspelled.upper()):
            raise InputError(f"{location}: has {misspelled}, which would be ignored; name it {misspelled.upper()}")
    load = getattr(module, name or "load", None)
    if not callable(load) and (name or not hasattr(module, "PARTS")):
        raise InputError(f"{location}: has no function {name or 'load'}(case)" + ("" if name else ", and no PARTS"))
    return module, load if callable(load) else None


def _import_module(location: str) -> ModuleType:
    if not location.endswith(".py"):
        if not location.startswith("verify_llama."):
            sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(location)
    path = Path(location).expanduser().resolve(strict=True)
    _remove_previous_adapter()
    _previous_adapter[path.parent] = set(sys.modules)
    sys.path.insert(0, str(path.parent))  # so that `import model` finds the file beside the adapter
    # The name is prefixed, since an adapter is often named after the package that it imports.
    spec = importlib.util.spec_from_file_location(f"adapter_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _remove_previous_adapter() -> None:
    """Unimport the modules beside the previous adapter, which would shadow the next adapter's or an edited file."""
    for directory, earlier_modules in _previous_adapter.items():
        for name in set(sys.modules) - earlier_modules:
            package = name.partition(".")[0]
            file = Path(inspect.getattr_static(sys.modules[name], "__file__", "") or "")
            is_sibling = file == directory / f"{package}.py" or file.is_relative_to(directory / package)
            if is_sibling and file.suffix == ".py" and package not in ("llama_impl", "oracles", "verify_llama"):
                del sys.modules[name]
        if str(directory) in sys.path:
            sys.path.remove(str(directory))
    _previous_adapter.clear()


def _get_spec(source: Any) -> str | None:
    """Return the value of `--impl` that selects this function or module, if there is one."""
    module = inspect.getmodule(source)
    file = getattr(module, "__file__", None)
    if file is None or source is module:
        return file
    name = getattr(source, "__name__", "")
    if getattr(module, name, None) is not source:
        return None
    return file if name == "load" else f"{file}:{name}"
