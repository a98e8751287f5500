"""`check --url` and `check --serve`: finds the checkpoint and the precision, and runs the server's checks."""

import shlex
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from threadpoolctl import threadpool_limits

from llama_impl.checkpoint import Checkpoint, open_checkpoint
from llama_impl.errors import InputError
from verify_llama.checks.engine import ENGINE_CHECK
from verify_llama.checks.quantizer import check_stored_quantizer, describe_quantization
from verify_llama.checks.server import ServerSession, check_packed_server, check_real_server
from verify_llama.contract.case import Case
from verify_llama.contract.limits import CAPABILITIES, Limits
from verify_llama.contract.quantization import infer_serving_limits
from verify_llama.probes.packed.source import PackedSource, generate_packed_source, recognize_packed_source
from verify_llama.process import reuse_freed_memory
from verify_llama.report.model import Report
from verify_llama.subjects.server.connection import Connection, parse_base_url, redact_command
from verify_llama.subjects.server.launch import PLACEHOLDER, launch_server, parse_command
from verify_llama.subjects.server.protocols import LlamaCppServer, Server, open_server

MIN_CONTEXT_LENGTH = 64
CONTEXT_MARGIN = 4  # servers reserve a few positions, and the last generated token needs one


@dataclass(frozen=True)
class ServerOptions:
    """The options of `check` under their own names, as the user gave them."""

    url: str | None = None
    serve: str | None = None
    ckpt: str | None = None
    config: str | None = None
    served_model: str | None = None
    layers: int | None = None
    max_len: int | None = None
    dtype: str | None = None
    limits: str | None = None
    seed: int = 0
    timeout: float | None = None

    def build_command(self, probe: str) -> str:
        values = {key: value for key, value in (vars(self) | {"probe": probe}).items() if value}
        flags = [word for key, value in values.items() for word in (f"--{key.replace('_', '-')}", str(value))]
        return shlex.join(["verify-llama", "check", *map(redact_command, flags)])


def check_server(options: ServerOptions, limits: Limits, probe: str | None = None) -> Report:
    _validate_options(options, limits)
    reuse_freed_memory()
    checkpoint, packed = _open_checkpoint(options)
    names = (
        [*packed.get_plan(Limits()).get_names(None), ENGINE_CHECK]
        if packed
        else ["checkpoint", ENGINE_CHECK, "tokenizer"]
    )
    names.append("quantizer")
    is_assumed, limits = not limits.activation_bits, infer_serving_limits(limits, checkpoint)
    if probe not in (None, *names):
        raise InputError(f"no probe is named {probe!r}; choose from {', '.join(names)}")
    with _connect(options, checkpoint) as connection:
        server = open_server(connection, checkpoint.config, options.seed, options.served_model)
        dtype, limits = options.dtype or _infer_dtype(server, checkpoint), _infer_limits(server, limits)
        plan = packed.get_plan(limits) if packed else None
        limits = replace(limits, max_len=plan.max_len) if plan else limits
        session = ServerSession(server, dtype, limits, options.seed, options.build_command, probe, bool(options.serve))
        if plan:
            with threadpool_limits(1, "blas"):  # probes are too small to gain from threads
                results = check_packed_server(session, plan)
        else:
            results = check_real_server(session, checkpoint)
    if session.is_selected("quantizer"):
        results.extend(check_stored_quantizer(packed, checkpoint, options.build_command("quantizer")))
    results.record_selection(probe)
    settings = {"dtype": dtype, "cache_dtype": limits.cache_dtype, "seed": options.seed}
    settings |= {"activation_bits": limits.activation_bits, "activation_group_size": limits.activation_group_size}
    settings |= {"checkpoint": options.ckpt, "config": options.config}
    longest = max((one.length for result in results.probe_results for one in result.probe.call_sequences), default=0)
    scope = [
        f"in {dtype}"
        + " (assumed; --dtype sets it)" * (not options.dtype)
        + f" with a {limits.cache_dtype or dtype} cache",
        *describe_quantization(limits, results, is_assumed),
        "gradients not checked",
        f"from the top {server.top_k} log-probabilities",
        f"holds for this {'config' if packed else 'checkpoint'} only, up to {longest:,} tokens",
    ]
    subject = redact_command(options.serve or f"{server.name} at {connection.url}")
    return results.build_report(subject, {k: v for k, v in settings.items() if v is not None}, {}, "; ".join(scope))


def _validate_options(options: ServerOptions, limits: Limits) -> None:
    if options.serve is not None:
        parse_command(options.serve)
        if options.url is not None or bool(options.ckpt) == bool(options.config):
            raise InputError("--serve requires either --config or --ckpt, and cannot be combined with --url")
    else:
        parse_base_url(options.url or "")
        if options.config or not options.ckpt:
            raise InputError(
                "--url requires --ckpt, the checkpoint that the server holds, and takes no --config; "
                "`probe-checkpoint` writes one to serve"
            )
    if options.layers and not options.config:
        raise InputError("--layers requires --config")
    for name in ("max_chunk", "max_batch", "last_token_only", "unsupported", *CAPABILITIES):
        if getattr(limits, name):
            raise InputError(f"--limits: {name} does not apply to a server")


def _open_checkpoint(options: ServerOptions) -> tuple[Checkpoint, PackedSource | None]:
    if options.config:
        generated = generate_packed_source(options.config, options.seed, options.layers, options.max_len)
        return generated.checkpoint, generated
    assert options.ckpt
    checkpoint = open_checkpoint(options.ckpt)
    packed = recognize_packed_source(checkpoint, options.ckpt, options.max_len)
    if not packed:
        if options.max_len:
            raise InputError("--max-len requires --config or a probe checkpoint")
        checkpoint.require_finite()
    return checkpoint, packed


@contextmanager
def _connect(options: ServerOptions, checkpoint: Checkpoint) -> Iterator[Connection]:
    if not options.serve:
        with closing(Connection(options.url or "", options.timeout)) as connection:
            yield connection
        return
    with tempfile.TemporaryDirectory(prefix="verify-llama-") as name:
        directory, paths = Path(name), {}
        for placeholder in set(PLACEHOLDER.findall(options.serve)) - {"port"}:
            # Builds of llama.cpp without F16C multiply float16 weights several times more slowly.
            gguf_dtype = "float32" if options.config else _get_gguf_dtype(checkpoint)
            default_dtype = gguf_dtype if placeholder == "gguf" else "bfloat16"
            case = Case(checkpoint, options.dtype or default_dtype, "cpu", 1, 1, directory)
            try:
                paths[placeholder] = case.gguf() if placeholder == "gguf" else case.path
            except NotImplementedError as error:
                raise InputError(f"--serve: {error}") from None
        with launch_server(parse_command(options.serve), paths, directory / "log", options.timeout) as connection:
            yield connection


def _get_gguf_dtype(checkpoint: Checkpoint) -> str:
    """llama.cpp rounds each product's input to the weights' dtype, and GPU backends use float16 even for float32."""
    name = next(name for name in checkpoint.shapes if name.endswith("o_proj.weight"))
    is_bfloat16 = checkpoint.format != "tiles" and checkpoint.read(name, slice(0, 1)).dtype.name == "bfloat16"
    return "bfloat16" if is_bfloat16 else "float16"


def _infer_dtype(server: Server, checkpoint: Checkpoint) -> str:
    """The coarsest dtype that this server uses by default. No API reports the actual one."""
    return _get_gguf_dtype(checkpoint) if isinstance(server, LlamaCppServer) else "bfloat16"


def _infer_limits(server: Server, limits: Limits) -> Limits:
    context_length = server.get_context_length() or server.config.max_position_embeddings
    if min(context_length, limits.max_len or context_length) < MIN_CONTEXT_LENGTH:
        raise InputError(f"the server's context must hold at least {MIN_CONTEXT_LENGTH} tokens")
    max_len = min(context_length - CONTEXT_MARGIN, limits.max_len or context_length)
    cache_dtype = limits.cache_dtype or ("float16" if isinstance(server, LlamaCppServer) else None)
    return replace(limits, max_len=max_len, cache_dtype=cache_dtype, logprobs=True)
