"""Turns fused groups into kernel calls."""

from tierbench.plan.lowering.program import lower

__all__ = ["lower"]
