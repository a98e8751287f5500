import numpy as np
import pytest

from oracles import Precision, Rounding
from verify_llama.contract.limits import Limits
from verify_llama.diagnosis.activations import ActivationParity
from verify_llama.diagnosis.catalog import CATALOG
from verify_llama.diagnosis.fault_model import FaultHypothesis, build_faulty_oracle
from verify_llama.probes.plan import get_plan


@pytest.mark.parametrize("layer", [None, 0, 1])
def test_layer_is_reported_only_for_a_fault_in_one_layer(layer):
    checkpoint, tokens, trace = get_plan(0, Limits()).get_probe("whole").checkpoint, np.arange(8)[None], {}
    relu = next(fault for fault in CATALOG if fault.name == "ffn-relu")
    oracle = build_faulty_oracle([FaultHypothesis(relu, layer=layer)], checkpoint, Rounding())
    oracle.compute_logits(tokens, hook=trace.setdefault)
    (fault,) = ActivationParity(checkpoint, tokens, trace, Precision()).find_faults()
    assert (fault.block, fault.layer, fault.hypothesis.fault) == ("ffn", layer, relu)
