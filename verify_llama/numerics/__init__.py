"""The comparison rule, and the oracle runs that it needs."""
