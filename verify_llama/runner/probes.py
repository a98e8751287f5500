"""Runs the probes of a plan: all of them, or a named one."""

from collections.abc import Iterator
from dataclasses import replace

from llama_impl.errors import InputError
from verify_llama.checks import coverage
from verify_llama.checks.model import check_probe, check_probes, check_single_probe
from verify_llama.checks.properties import check_properties
from verify_llama.checks.results import CheckResults
from verify_llama.checks.sensitivity import prefetch_sentinels
from verify_llama.checks.session import Session
from verify_llama.contract.limits import Limits
from verify_llama.contract.ops import OP_SPECS
from verify_llama.diagnosis.result import ProbeResult
from verify_llama.numerics.tolerance import get_precision
from verify_llama.probes.packed.plan import PackedPlan
from verify_llama.probes.plan import SCALE_PROBES, Plan
from verify_llama.probes.probe import Probe
from verify_llama.runner.verdict import is_same_fault_in_op, merge_results

SENSITIVE_WEIGHT_BITS = 8  # at this weight_bits, the probes detect every sentinel fault


def prefetch_references(plan: Plan | PackedPlan, dtype: str) -> Iterator[object]:
    """Compute the oracle's output for one probe at each step, while the subject's process is busy."""
    precision, results = get_precision(dtype, plan.limits), []
    for probe in map(plan.get_probe, plan.get_names(None)):
        yield probe.get_reference(precision).compute_tolerance(1)
        results += [ProbeResult(probe, precision, None)] * (dtype in probe.dtypes)
    yield from prefetch_sentinels(results)


def check_all_probes(session: Session, shrink: bool, may_increase_weight_bits: bool) -> tuple[Session, CheckResults]:
    """Also returns the session, whose limits now include a missing cache."""
    if session.packed:
        session = session.load_shared_model(list(map(session.plan.get_probe, session.plan.get_names(None))))
    elif session.info.has_model:
        first_name = next(n for n in session.plan.get_names(None) if n in (session.info.probe_filter or [n]))
        session = session.load_shared_model([session.plan.get_probe(first_name)])
    if may_increase_weight_bits:
        session = _increase_weight_bits(session)
    if session.limits.logprobs or session.declared_weights:  # the oracle's values depend on the subject's replies
        session.executor.prefetch_tasks = iter(())
    elif session.plan_limits != Limits() or session.packed:
        session.executor.prefetch_tasks = prefetch_references(session.plan, session.dtype)

    def iter_probes(*parts: str | None) -> Iterator[Probe]:
        for part in filter(session.info.has_part, parts):
            yield from map(session.plan.get_probe, session.plan.get_names(part))

    results = check_probes(session, iter_probes(None, "padded"), shrink)
    if session.info.has_model:
        property_results = check_properties(session, session.plan.properties, results.probe_results)
        merge_results(results, property_results, lambda known, new: True)  # any fault can violate a property
    op_results = CheckResults()
    for op in OP_SPECS:  # each op is diagnosed separately, since it may not be the model's code
        op_results.extend(check_probes(session, iter_probes(op), shrink))
    merge_results(results, op_results, is_same_fault_in_op)
    if session.info.has_model:
        results.extend(coverage.check_model_coverage(session, results))
    else:
        results.skip("the whole model", "the subject has no load()")
    return session, results


def _increase_weight_bits(session: Session) -> Session:
    """With weight_bits < 8, sentinels pass. A subject that passes every probe with 8 is compared at that tolerance."""
    if not session.info.has_model or (session.precision.weight_bits or 16) >= SENSITIVE_WEIGHT_BITS:
        return session
    stricter_session = replace(session, limits=replace(session.limits, weight_bits=SENSITIVE_WEIGHT_BITS))
    session.executor.prefetch_tasks = iter(())
    for part in filter(session.info.has_part, (None, "padded", *OP_SPECS)):
        names = (
            name for name in stricter_session.plan.get_names(part) if name in (session.info.probe_filter or [name])
        )
        probes = (probe for probe in map(stricter_session.plan.get_probe, names) if session.dtype in probe.dtypes)
        if not all(check.passed for probe in probes for check in check_probe(stricter_session, probe).checks):
            return session
    return stricter_session


def check_scale(session: Session) -> CheckResults:
    """Runs last and stops at the first finding, since an out-of-bounds access leaves the CUDA context unusable."""
    results = CheckResults()
    for spec in (spec for spec in SCALE_PROBES if session.info.has_part(spec.part)):
        if results.findings:
            results.skip(spec.name, "an earlier scale probe failed")
        else:
            results.extend(check_probes(session, [spec.build_probe(session.seed, session.limits)], shrink=False))
    return results


def check_named_probe(session: Session, name: str, length: int | None) -> CheckResults:
    def get_probe(plan: Plan | PackedPlan) -> Probe:
        return plan.get_probe(name).truncate_tokens(length) if length else plan.get_probe(name)

    probe = get_probe(session.plan)
    if not session.info.has_part(probe.part):
        missing = f"PARTS.{probe.part}" if probe.part else "load"
        raise InputError(f"the probe {name} requires {missing}, which {session.executor.name} does not have")
    if session.dtype not in probe.dtypes:
        raise InputError(f"the probe {name} requires {' or '.join(probe.dtypes)}, got {session.dtype}")
    if probe.part is None and not probe.get_skip_reason(session.limits):
        session = session.load_shared_model([probe])
        probe = probe if session.limits == session.info.limits else get_probe(session.plan)
    return check_single_probe(session, probe, length)
