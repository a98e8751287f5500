from verify_llama.diagnosis.catalog import CATALOG
from verify_llama.selftest.mutants import MUTANTS
from verify_llama.selftest.mutants.families import FAMILY_MUTANTS


def test_every_catalog_entry_has_a_mutant_of_its_component():
    covered = {(mutant.cause, mutant.component) for mutant in (MUTANTS | FAMILY_MUTANTS).values() if mutant.cause}
    assert covered == {(fault.name, fault.block) for fault in CATALOG}
