"""Turns a graph and a backend's capabilities into fused steps and kernel calls. Nothing is run."""

from tierbench.plan.fusion import IDEAL
from tierbench.plan.launches import Launch, Program, Stored
from tierbench.plan.steps import Plan, PlanStep, make_plan

__all__ = ["IDEAL", "Launch", "Plan", "PlanStep", "Program", "Stored", "make_plan"]
