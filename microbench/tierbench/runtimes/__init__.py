"""Runs whole networks, in a library's runtime or on our executor. `registry` finds the runtimes."""

from tierbench.runtimes.session import Model, Runtime, Session, SessionFacts
from tierbench.runtimes.steps import Executed, StepFacts

__all__ = ["Executed", "Model", "Runtime", "Session", "SessionFacts", "StepFacts"]
