"""LLaMA in float64 NumPy. It shares no code with any implementation that it checks."""

from oracles.blocks import Blocks, Positions
from oracles.model import Oracle
from oracles.rounding import Precision, Rounding

__all__ = ["Blocks", "Oracle", "Positions", "Precision", "Rounding"]
