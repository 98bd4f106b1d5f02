"""Defines the request that a measuring command makes, and checks it before anything runs."""

import dataclasses
import itertools
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from pydantic import TypeAdapter, ValidationError

from tierbench.errors import InputError
from tierbench.measure.models import Model, PathLike, check_sweep
from tierbench.models.shapes import NamedProblem
from tierbench.results import Cache
from tierbench.runtimes.loadgen import SCENARIOS, require_loadgen
from tierbench.wording import plural
from tierbench_kernels.backends.walks import broadcast_strides
from tierbench_kernels.precision import ELEMENTS, LAYER_PRECISIONS, PRECISIONS
from tierbench_kernels.problem import (
    CLASSES_BY_KIND,
    AttentionProblem,
    ConvProblem,
    ElementwiseProblem,
    GemmProblem,
    NormProblem,
    Problem,
    problem_from_dict,
)
from tierbench_kernels.problem.passes import ARITY
from tierbench_kernels.registry import MAX_THREADS

_MAX_SUSTAIN_SECONDS = 86_400

ThreadCount: TypeAlias = int | Literal["all"]
CpuChoice: TypeAlias = str | Sequence[int] | None  # text is written as 0-3,8; None is every CPU allowed


class Progress(NamedTuple):
    phase: str
    done: float  # of this phase, from 0 to 1


class ProblemToTime(NamedTuple):
    """A kernel problem to time, with the name and batch size that its record shows."""

    name: str
    problem: Problem
    batch: int


class DecodePass(NamedTuple):
    """The weight GEMMs that a language model runs to decode one token of each sequence."""

    model: str
    precision: str
    batch: int
    calls: dict[GemmProblem, int]
    weight_bytes: int  # of the whole model
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Request:
    backends: Sequence[str]
    gemm_only: Sequence[str] = ()  # backends that time only `subjects`, and only if available
    threads: Sequence[ThreadCount] = ()  # empty means the command's default
    library_threads: bool = False  # without `threads`, each library also runs on its own default count
    cpus: CpuChoice = None
    subjects: Sequence[ProblemToTime] = ()
    decodes: Sequence[DecodePass] = ()  # totalled from the times of `subjects`
    models: Sequence[Model] = ()  # models whose kernels are timed alone
    runs: Sequence[Model] = ()  # models that run whole; one that is also in `models` has its layers timed
    extras: Sequence[Model] = ()  # further models that run whole, without measuring peak memory
    streams: Sequence[int] = ()
    provider: str | None = None
    scenarios: Sequence[str] = ()  # LoadGen's scenarios
    sustained_share: float = 0.0  # the share of the budget for sustained runs, one network at a time
    sustain_seconds: float | None = None  # or the length of each sustained run, on top of the budget
    meter: PathLike | None = None  # an external power meter's log
    caches: Sequence[Cache] = ()  # empty means warm, or for a model whatever its footprint implies
    algorithms: Sequence[str] = ()  # empty means all that the backend offers
    roof_threads: Sequence[int] = ()  # thread counts that get roofs though they have no cases
    roof_precisions: Sequence[str] = ()  # the compute roofs that the `roofs` command measures
    budget_seconds: float
    fewest_rounds: int = 3
    tune_trials: int = 0
    timeout_seconds: float = 30.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not self.backends:
            raise InputError("--backend: name at least one; `tierbench backends` lists them")
        check_sweep(self.roof_precisions, (), dict.fromkeys([*LAYER_PRECISIONS, *PRECISIONS]))
        for count in self.threads:
            if count != "all" and not 1 <= count <= MAX_THREADS:
                raise InputError(f"--threads must be from 1 to {MAX_THREADS}, not {count}")
        for cache in self.caches:
            if cache not in ("warm", "cold"):
                raise InputError(f"--cache: unknown state {cache!r}; choose from warm, cold")
        for flag, seconds in (("--budget", self.budget_seconds), ("--timeout", self.timeout_seconds)):
            if not 0 < seconds < math.inf:
                raise InputError(f"{flag} must be a number of seconds above 0, not {seconds}")
        if self.sustain_seconds is not None and not 0 < self.sustain_seconds <= _MAX_SUSTAIN_SECONDS:
            raise InputError(
                f"--sustain must be above 0 and at most {_MAX_SUSTAIN_SECONDS} seconds, "
                f"not {self.sustain_seconds}"
            )
        most_threads = max([1, *(count for count in self.threads if count != "all")])
        for count in self.streams:
            if not 1 <= count <= MAX_THREADS // most_threads:
                raise InputError(f"--streams must be from 1 to {MAX_THREADS // most_threads}, not {count}")
        if self.provider is not None:
            from tierbench.runtimes.onnxruntime.providers import choose_provider

            if not {"onnxruntime", "all"} & {spec.partition(":")[0] for spec in self.backends}:
                raise InputError("--provider is ONNX Runtime's; add onnxruntime to --backend")
            provider = choose_provider(self.provider)
            if "all" not in self.backends and not any(map(provider.runs_on, self.backends)):
                raise InputError(
                    f"--provider {self.provider!r} needs {provider.spec} among --backend; add it"
                )
        for name in self.scenarios:
            if name not in SCENARIOS:
                raise InputError(f"--loadgen: unknown scenario {name!r}; choose from {', '.join(SCENARIOS)}")
        if self.scenarios:
            require_loadgen()
        for flag, number in (("--seed", self.seed), ("--tune", self.tune_trials)):
            if number < 0:
                raise InputError(f"{flag} must be 0 or more, not {number}")

    @property
    def seconds_after_rounds(self) -> float:
        return 0.0 if self.sustain_seconds else self.sustained_share * self.budget_seconds

    @property
    def roofs_only(self) -> bool:
        """Whether this is the `roofs` command, which measures roofs without any cases."""
        return bool(self.roof_precisions)


def is_product(problem: Problem) -> bool:
    """Whether it is a GEMM or a convolution, which tier 1 times on every backend."""
    return isinstance(problem, GemmProblem | ConvProblem)


def subjects(
    named: Iterable[NamedProblem], precisions: Sequence[str], batches: Sequence[int]
) -> list[ProblemToTime]:
    """Lists each problem at each batch size and precision. An empty list keeps the problem's own."""
    check_sweep(precisions, batches, PRECISIONS)
    found = []
    for name, problem in ((each.name, each.problem) for each in named):
        own_batch = problem.batch if isinstance(problem, ConvProblem | AttentionProblem) else 1
        for batch, precision in itertools.product(batches or [1], precisions or [problem.precision]):
            try:
                changed = dataclasses.replace(_with_batch_multiplied(problem, batch), precision=precision)
                _check_operands(changed)
            except ValueError as error:
                raise InputError(f"{name}: {error}") from error
            found.append(ProblemToTime(name, changed, own_batch * batch))
    return found


def _check_operands(problem: Problem) -> None:
    """Raises ValueError for a pass that can be counted, as a model's empty layers are, but cannot be run."""
    try:
        *inputs, output = (*problem.inputs, problem.output)
    except KeyError as error:
        raise ValueError(f"{error} is not a type; choose from {', '.join(ELEMENTS)}") from None
    if any(size < 1 for operand in (*inputs, output) for size in operand.shape):
        raise ValueError("every size must be at least 1")
    if isinstance(problem, NormProblem) and not (problem.shape and problem.size > 0):
        raise ValueError("a norm needs an axis, and a size of at least 1")
    if isinstance(problem, ElementwiseProblem):
        shapes = problem.input_shapes
        if len(shapes) != (count := ARITY.get(problem.operation, len(shapes))):
            raise ValueError(f"{problem.operation} takes {plural(count, 'input')}, not {len(shapes)}")
        for shape in shapes:
            broadcast_strides(shape, problem.shape)


def _with_batch_multiplied(problem: Problem, batch: int) -> Problem:
    """Multiplies the batch: more rows for a dense layer, more images for a convolution."""
    if isinstance(problem, GemmProblem) and problem.constant and problem.batch == 1:
        return dataclasses.replace(problem, m=problem.m * batch)
    if isinstance(problem, GemmProblem | ConvProblem | AttentionProblem):
        return dataclasses.replace(problem, batch=problem.batch * batch)
    if batch > 1:
        raise ValueError(f"--batch does not apply to a {problem.kind} problem; put the batch in --problem")
    return problem


def parse_problem(text: str) -> Problem:
    """Parses JSON, as in a record's `problem`. Fields with defaults may be left out."""
    try:
        fields = json.loads(text)
        if not isinstance(fields, dict) or fields.get("kind") not in list(CLASSES_BY_KIND):
            raise ValueError(f'it needs a "kind", which is one of {", ".join(sorted(CLASSES_BY_KIND))}')
        TypeAdapter(CLASSES_BY_KIND[fields["kind"]]).validate_json(text, strict=True)
        return problem_from_dict(fields)
    except ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join([*map(str, first["loc"]), first["msg"]])
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        cause = str(error)
    raise InputError(f'--problem: {cause}; give JSON such as {{"kind":"gemm","m":8,"n":64,"k":64}}')
