"""The order of probes that finds a mutant's first failure soonest."""

from verify_llama.checks.session import Session
from verify_llama.probes.probe import Probe


def list_probes(session: Session, component: str) -> list[Probe]:
    """The model's probes for the session's dtype, those of `component` first."""
    probes = map(session.plan.get_probe, session.plan.get_names(None))
    return sorted((one for one in probes if session.dtype in one.dtypes), key=lambda one: one.component != component)
