"""A record's key: a hash of its case, and never of its name."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import Any

from tierbench_kernels.problem import Problem


def case_key(tier: int, problem: object, runner: Sequence[object], state: object) -> str:
    """`runner` is the device, backend, instruction set, method and threads, then any unusual placement."""
    return short_digest(json.dumps([tier, problem, *runner, state], sort_keys=True))


def imported_key(device: str, model: str, precision: str, counted_as: str, inputs: int) -> str:
    return short_digest(ascii((device, model, precision, counted_as, inputs)))


def essentials(problem: Problem) -> dict[str, Any]:
    """The fields that differ from their defaults, so that a field added later changes no earlier key."""
    defaults = {spec.name: spec.default for spec in dataclasses.fields(problem)}
    return {name: value for name, value in problem.to_dict().items() if value != defaults.get(name)}


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
