"""The `check` command."""

from contextlib import closing
from typing import Annotated

from typer import Option

from llama_impl.config import require_dtype
from llama_impl.errors import InputError
from verify_llama.cli.options import (
    CONFIG_HELP,
    Device,
    Html,
    Impl,
    Json,
    Layers,
    OptionalCkpt,
    Seed,
    exit_with_report,
    parse_limits,
    require_outputs,
)


def check(
    impl: Impl = "llama_impl",
    ckpt: OptionalCkpt = None,
    config: Annotated[
        str | None, Option(help=f"Load the subject once, at this model's own shapes. {CONFIG_HELP}")
    ] = None,
    layers: Layers = None,
    max_len: Annotated[
        int | None, Option(min=32, help="With --config, the longest sequence; about 2,100 if unset.")
    ] = None,
    url: Annotated[str | None, Option(help="Check this running completions server, which holds --ckpt.")] = None,
    serve: Annotated[
        str | None,
        Option(metavar="COMMAND", help="Start and check this server; {model} or {gguf}, and {port}, are filled in."),
    ] = None,
    served_model: Annotated[str | None, Option(help="The model's name, if the server offers several.")] = None,
    limits: Annotated[
        str | None, Option(help='A server\'s Limits as JSON, such as \'{"cache_dtype": "int8"}\'.')
    ] = None,
    gradients: Annotated[
        bool, Option("--gradients", help="Also check the backward passes of the ops and the training step in PARTS.")
    ] = False,
    dtype: Annotated[
        str | None,
        Option(help="The compute dtype: float32 (default), bfloat16 or float16. A server's is assumed if unset."),
    ] = None,
    device: Device = None,
    seed: Seed = 0,
    json_file: Json = None,
    html: Html = None,
    require: Annotated[
        list[str] | None, Option(metavar="FEATURE", help="Fail unless this feature was checked. Repeatable.")
    ] = None,
    probe: Annotated[str | None, Option(help="Run only this probe. The exit status is then 1 or 2, never 0.")] = None,
    length: Annotated[int | None, Option(min=1, help="Truncate that probe to this many tokens.")] = None,
    timeout: Annotated[
        float | None,
        Option(min=0.1, help="Seconds after which one call counts as a hang; 60 for probes, 120 for a server."),
    ] = None,
) -> None:
    """Run the probes and properties; with --ckpt, also parity on that checkpoint."""
    from verify_llama.subjects.executors.launch import launch_executor

    dtype = dtype if dtype is None else require_dtype(dtype)
    require_outputs(json_file, html, impl.partition(":")[0], ckpt, config)
    if url is not None or serve is not None:
        _reject_options(
            "does not apply to a server",
            impl=impl != "llama_impl",
            device=device,
            require=require,
            length=length,
            gradients=gradients,
        )
        from verify_llama.runner.server import ServerOptions, check_server

        options = ServerOptions(url, serve, ckpt, config, served_model, layers, max_len, dtype, limits, seed, timeout)
        exit_with_report(check_server(options, parse_limits(limits or "{}"), probe), json_file, html)
    _reject_options("requires --url or --serve", served_model=served_model, limits=limits)
    # The subject starts first, so that both processes import their libraries at the same time.
    with closing(launch_executor(impl, device, timeout)) as executor:
        from verify_llama.runner.adapter import check_subject

        report = check_subject(
            executor,
            ckpt,
            dtype or "float32",
            seed,
            probe,
            length,
            require=require or (),
            config=config,
            layers=layers,
            max_len=max_len,
            gradients=gradients,
        )
    exit_with_report(report, json_file, html)


def _reject_options(reason: str, **options: object) -> None:
    for name in filter(options.get, options):
        raise InputError(f"--{name.replace('_', '-')} {reason}")
