"""Faulty implementations, one module for each component.

In the lambdas, `m` is the model and `M.method(m, ...)` is the correct method.
"""

from verify_llama.selftest.mutants import attention, embedding, ffn, kv_cache, lm_head, norm, residual, rope, sizes

MUTANTS = {
    mutant.name: mutant
    for module in (embedding, lm_head, norm, rope, attention, kv_cache, ffn, residual, sizes)
    for mutant in module.MUTANTS
}
