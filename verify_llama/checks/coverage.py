"""What the checks that ran have covered, and whether that is enough for a pass."""

from collections.abc import Collection
from dataclasses import replace

from verify_llama.checks.quantizer import describe_quantization
from verify_llama.checks.results import CheckResults
from verify_llama.checks.session import Session
from verify_llama.contract.features import FEATURES, get_features, is_extrapolation
from verify_llama.contract.limits import CAPABILITIES
from verify_llama.contract.ops import LOSS_SPECS
from verify_llama.contract.parts import PART_NAMES
from verify_llama.probes.packed.plan import PackedPlan
from verify_llama.probes.registry import BASIC_PROBE_NAMES
from verify_llama.report.model import Check, Finding

PROBED_FEATURES = tuple(feature for feature in FEATURES if feature != "longrope")  # no default probe has longrope
REQUIRABLE_FEATURES = (*FEATURES, *CAPABILITIES, *PART_NAMES, "gradients")
TRAINING_PARTS = {*LOSS_SPECS, "train"}  # only gradient checks run these


def check_model_coverage(session: Session, completed: CheckResults) -> CheckResults:
    """List what the limits excluded from every probe, and require that the basic probes were judged."""
    results, limits = CheckResults(), session.limits
    for limit, excluded in (
        ("max_chunk", f"calls of more than {limits.max_chunk} tokens"),
        ("max_batch", f"batches of more than {limits.max_batch}"),
        ("max_len", f"sequences of more than {limits.max_len} tokens"),
        ("last_token_only", "logits before a call's last token"),
        ("head_dims", "other head sizes"),
    ):
        if getattr(limits, limit):
            results.skip(excluded, f"LIMITS sets {limit}")
    if isinstance(plan := session.plan, PackedPlan):
        for name, reason in plan.list_omissions().items():
            results.skip(name, reason)
    if reasons := completed.list_missing_checks(session.info.probe_filter or BASIC_PROBE_NAMES):
        remedy = "; with weight_bits, also declare Parts(quantize=...)" * bool(session.precision.weight_bits)
        results.inconclusive_reasons.append(reasons[0] + remedy)
    return results


def get_checked_features(session: Session, completed: CheckResults) -> set[str]:
    """The features and parts that at least one comparison exercised."""
    checked = set(completed.checked_features)
    for probe in (result.probe for result in completed.probe_results):
        config = probe.checkpoint.config
        checked |= {probe.part} if probe.part else set()
        if probe.part is None or not session.info.has_model:  # an op does not show that the model has a feature
            checked |= get_features(config) | probe.required_features
        for sequence in probe.call_sequences:
            checked |= {"cache"} if len(sequence.chunk_sizes) > 1 else set()
            checked |= {"chunks"} if max(sequence.chunk_sizes[1:], default=0) > 1 else set()
            checked |= {"extrapolation"} if is_extrapolation(config, sequence.length) else set()
    return checked - set(session.limits.unsupported)


def describe_scope(session: Session, completed: CheckResults, device: bool = True) -> str:
    """The end of a pass's verdict line. `device` is False if the subject ran outside the harness."""
    checked = get_checked_features(session, completed)
    clauses = [f"in {session.dtype}" + f" on {session.info.device}" * device]
    clauses += describe_quantization(session.limits, completed)
    if session.limits.weight_bits != session.info.limits.weight_bits:
        declared = f"weight_bits={session.info.limits.weight_bits}"
        clauses.append(f"every probe agrees to {session.limits.weight_bits} bits, so none exercised {declared}")
    if ops := sorted(name.removeprefix("gradients:") for name in checked if name.startswith("gradients:")):
        clauses += [f"gradients of {', '.join(ops)} only"] * ("gradients" not in checked)
    elif "gradients" not in checked:
        clauses.append("gradients not checked")
    if not session.info.has_model:
        clauses.append(f"only the parts {', '.join(sorted(session.info.parts - (TRAINING_PARTS - checked)))}")
    elif session.packed:
        clauses.append(f"holds for this config only, up to {session.plan.limits.max_len:,} tokens")
        clauses += ["cached decoding not checked"] * ("cache" not in checked)
    else:
        if missing := [feature for feature in PROBED_FEATURES if feature not in checked]:
            clauses.append(f"features not checked: {', '.join(missing)}")
        clauses.append("longrope and other model families are probed only with --config")
    return "; ".join(clauses)


def describe_undeclared_errors(session: Session, completed: CheckResults) -> str | None:
    """If optional cases raised, return why there can be no pass and, on a second line, the LIMITS that skip them."""
    cases = [case for case in completed.rejected_cases if case.error]
    if not cases:
        return None
    checked, features = get_checked_features(session, completed), set[str]()
    for case in sorted(cases, key=lambda case: len(case.features)):
        if not case.features & features:
            features |= case.features - checked or case.features
    message = f"the optional case {cases[0].name} {cases[0].reason}. Fix that or, if the case is unsupported, raise"
    if not features:
        return f"{message} NotImplementedError"
    limits = replace(session.info.limits, unsupported=[*session.info.limits.unsupported, *features])
    return f"{message} NotImplementedError or declare\nLIMITS = verify_llama.{limits!r}"


def check_required_features(
    session: Session, completed: CheckResults, required: Collection[str], **options: object
) -> CheckResults:
    """A required feature fails if no comparison exercised it, or if a case with no other option was rejected."""
    results, checked = CheckResults(), get_checked_features(session, completed)
    for feature in required:
        rejected = next((case for case in completed.rejected_cases if case.features == {feature}), None)
        if feature in checked and not rejected:
            continue
        reason = f"{rejected.name}: {rejected.reason}" if rejected else "no comparison exercised it"
        reason = "the subject does not support it" if feature in session.limits.unsupported else reason
        name, command = f"require-{feature}", session.build_command(require=feature, **options)
        results.checks.append(Check(name, "required features", reason, False, None))
        problem = f"the required feature {feature} was not checked ({reason})"
        results.findings.append(Finding(None, None, None, None, None, command, name, problem=problem, shown_by=[name]))
    return results
