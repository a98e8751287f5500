"""One handler for each kind of request."""

import inspect
import platform
import sys
from contextlib import ExitStack
from functools import partial, singledispatch
from typing import Any

import numpy as np

from verify_llama.contract.case import convert_input
from verify_llama.contract.features import get_optional_features
from verify_llama.contract.requests import (
    BackwardRequest,
    DescribeRequest,
    ExecutionResult,
    ForwardRequest,
    GreedyRequest,
    ModelSpec,
    OpRequest,
    QuantizeRequest,
    Request,
    SamplerCall,
    SampleRequest,
    SubjectInfo,
    TokenizeRequest,
    TrainRequest,
)
from verify_llama.subjects.arrays import convert_output
from verify_llama.subjects.driver import decode_greedily, run_forward_calls
from verify_llama.subjects.errors import InvalidOutputError, append_result, mark_errors_optional, record_errors
from verify_llama.subjects.gradients import run_backward_call, run_training_step
from verify_llama.subjects.runtime import SubjectRuntime, disable_gradients, restore_default_dtype

REPORTED_LIBRARIES = ("numpy", "torch", "transformers", "jax", "llama_cpp")


@singledispatch
def handle_request(request: Request, runtime: SubjectRuntime) -> Any:
    raise TypeError(f"no handler is registered for {type(request).__name__}")


@handle_request.register
def _describe(request: DescribeRequest, runtime: SubjectRuntime) -> SubjectInfo:
    subject, versions = runtime.definition, {"python": platform.python_version()}
    for name in filter(sys.modules.__contains__, REPORTED_LIBRARIES):
        versions[name] = str(getattr(sys.modules[name], "__version__", ""))
    capabilities = subject.limits, subject.load is not None, subject.parts.defined_names
    return SubjectInfo(*capabilities, runtime.device, versions, subject.probe_filter, subject.timeout_seconds)


@handle_request.register
def _run_forward(request: ForwardRequest, runtime: SubjectRuntime) -> ExecutionResult:
    execution, limits = ExecutionResult(), runtime.definition.limits
    with record_errors(execution), runtime.open_model(request.model) as (case, model):
        execution.cacheless = not model.has_cache
        for index, sequence in enumerate(request.sequences):
            with ExitStack() as stack:
                if request.trace and index == 0 and "torch" in sys.modules:
                    from verify_llama.subjects.tracing import trace_activations

                    stack.enter_context(trace_activations(case.config, sequence.length, execution.trace))
                append_result(execution, run_forward_calls, model, sequence, case, limits, runtime.heartbeat)
    return execution


@handle_request.register
def _decode(request: GreedyRequest, runtime: SubjectRuntime) -> ExecutionResult:
    execution, limits = ExecutionResult(), runtime.definition.limits
    length = len(request.prompt) + request.token_count
    spec = ModelSpec(request.checkpoint, request.dtype, 1, min(length, limits.max_len or length))
    with record_errors(execution), runtime.open_model(spec) as (case, model):
        tokens = decode_greedily(model, request.prompt, request.token_count, case, limits, runtime.heartbeat)
        execution.results = [tokens]
    return execution


@handle_request.register
def _run_ops(request: OpRequest, runtime: SubjectRuntime) -> ExecutionResult:
    execution, convert = ExecutionResult(), partial(_convert_argument, runtime, request.dtype)
    with record_errors(execution), restore_default_dtype(), disable_gradients():
        for call in request.calls:
            runtime.heartbeat()
            append_result(execution, call.run, runtime.definition.parts, request.checkpoint, convert, convert_output)
    return execution


@handle_request.register
def _run_backward(request: BackwardRequest, runtime: SubjectRuntime) -> ExecutionResult:
    execution, convert = ExecutionResult(), partial(_convert_argument, runtime, request.dtype)
    with record_errors(execution), restore_default_dtype():
        append_result(execution, run_backward_call, request.call, runtime.definition.parts, request.checkpoint, convert)
    return execution


@handle_request.register
def _train(request: TrainRequest, runtime: SubjectRuntime) -> ExecutionResult:
    execution, build_step, checkpoint = ExecutionResult(), runtime.definition.parts.train, request.checkpoint
    assert build_step is not None
    runtime.unload_model()  # two copies of a real model may not fit
    max_batch, max_len = map(max, zip(*(batch.tokens.shape for batch in request.batches), strict=True))
    open_case = runtime.open_case(checkpoint, request.dtype, max_batch, max_len)
    with record_errors(execution), restore_default_dtype(), open_case as case:
        with mark_errors_optional(bool(get_optional_features(case.config))):
            step = build_step(case)
        for batch in request.batches:
            runtime.heartbeat()
            append_result(execution, run_training_step, step, batch, checkpoint, request.loss_only)
    return execution


@handle_request.register
def _quantize(request: QuantizeRequest, runtime: SubjectRuntime) -> ExecutionResult:
    execution, quantize = ExecutionResult(), runtime.definition.parts.quantize
    assert quantize is not None
    with record_errors(execution), restore_default_dtype(), disable_gradients():
        for name in request.names:
            runtime.heartbeat()
            weight = request.checkpoint.read(name)
            output = quantize(name, _convert_argument(runtime, request.dtype, weight))
            execution.results.append(None if output is None else convert_output(output, weight.shape))
            if output is not None and not np.isfinite(execution.results[-1]).all():
                raise InvalidOutputError(f"returned NaN or infinity for {name}")
    return execution


@handle_request.register
def _tokenize(request: TokenizeRequest, runtime: SubjectRuntime) -> ExecutionResult:
    execution, open_tokenizer = ExecutionResult(), runtime.definition.parts.tokenizer
    assert open_tokenizer is not None
    with record_errors(execution):
        with mark_errors_optional():  # no implementation reads every tokenizer format
            encode = open_tokenizer(request.directory)
        execution.results = [[int(token) for token in encode(text)] for text in request.texts]
    return execution


@handle_request.register
def _sample(request: SampleRequest, runtime: SubjectRuntime) -> ExecutionResult:
    execution, sampler = ExecutionResult(), runtime.definition.parts.sampler
    assert sampler is not None

    def compute_probabilities(call: SamplerCall) -> np.ndarray | None:
        if call.top_k and "top_k" not in inspect.signature(sampler).parameters:
            return None
        logits, options = _convert_argument(runtime, request.dtype, call.logits), {"top_k": call.top_k}
        output = sampler(logits, call.temperature, call.top_p, **options if call.top_k else {})
        return convert_output(output, call.logits.shape)

    with record_errors(execution):
        for call in request.calls:
            append_result(execution, compute_probabilities, call)
    return execution


def _convert_argument(runtime: SubjectRuntime, dtype: str, values: np.ndarray) -> Any:
    dtype = "int64" if values.dtype.kind == "i" else dtype
    return convert_input(values, dtype, runtime.device, runtime.definition.parts.numpy)
