"""The cases of a run: kernels, whole networks and roof probes, each on one backend and set of CPUs."""

import contextlib
import itertools
import json
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple, TypeVar

from tierbench.errors import InputError
from tierbench.graph import Graph, Work
from tierbench.graph.precisions import deployed_floats, half_floats, is_unquantized, is_weight_only
from tierbench.graph.retyping import retype, widen_small_floats
from tierbench.host.sensors import open_meter
from tierbench.host.sensors.meter import Meter
from tierbench.host.topology import cpu_list_text
from tierbench.measure.backends import OpenBackend, OpenBackends, can_pin, chosen_host, cpu_set
from tierbench.measure.jobs import JobError, KernelJob, NetworkJob, Target, Task
from tierbench.measure.library_threads import default_threads
from tierbench.measure.models import Model, binding_flags
from tierbench.measure.request import ProblemToTime, Progress, Request, is_product
from tierbench.measure.worker.pool import WorkerPool
from tierbench.models.pytorch import BACKEND
from tierbench.plan import Plan, PlanStep, make_plan
from tierbench.results import Cache
from tierbench.results.schema import case_key, non_default_fields
from tierbench.roofline.bound import wider_precisions
from tierbench.runtimes.onnxruntime import providers
from tierbench.runtimes.registry import runs_in_pytorch
from tierbench_kernels.backend import TF32
from tierbench_kernels.precision import FLOATS, HALF_FLOATS
from tierbench_kernels.problem import AttentionProblem, ConvProblem, GemmProblem, NormProblem, Problem

_TUNING_SECONDS = 900.0  # the time allowed for cuDNN's search or TensorRT's build, per network
_LIVE_TENSORS = 6  # copies of the largest tensor: enough for a residual block and its conversions
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class KernelCase:
    """A case of tier 1: one problem on one backend."""

    backend: OpenBackend
    job: KernelJob
    batch: int
    request: Request
    names: dict[str, None] = field(default_factory=dict)  # an ordered set

    @property
    def task(self) -> Task:
        return Task(self.backend.target, self.job)

    @property
    def arithmetic(self) -> str:
        """The name of its compute roof."""
        return TF32 if self.job.algorithm == TF32 else self.job.problem.types.arithmetic

    @property
    def refusal(self) -> JobError | None:
        """Why it cannot run, where that is known without trying."""
        if self.backend.error:
            return self.backend.error
        if self.backend.is_runtime_only:
            return JobError("unsupported", "it runs only whole networks; use `tierbench network`")
        lack = self.backend.facts.capabilities.lacks(self.job.problem)
        return JobError("unsupported", lack) if lack else None

    @property
    def key(self) -> str:
        return _record_key(
            self.backend, 1, non_default_fields(self.job.problem), self.job.algorithm, self.job.cache
        )

    def command(self) -> str:
        """Returns the command that times just this case, without the model or list that it came from."""
        problem = self.job.problem
        fields = non_default_fields(problem)
        fields.pop("precision", None)
        if fields.keys() == {"kind", "m", "n", "k"}:
            words = ["--gemm", str(problem)]
        else:
            words = ["--problem", json.dumps(fields, separators=(",", ":"))]
        words += ["--precision", problem.precision, "--cache", self.job.cache]
        words += _placement_words(self.backend, self.backend.target.threads, self.request)
        return shlex.join(["tierbench", "kernels", *words, *_flag_words({"algorithm": self.job.algorithm})])


@dataclass(frozen=True)
class Run:
    """A case of tiers 2 and 3: one model, run whole on one backend."""

    model: Model
    backend: OpenBackend  # its CPUs are those of all the streams together
    job: NetworkJob
    threads: int  # of each stream
    plan: Plan  # our executor's plan; a library makes its own
    cache: Cache  # follows from the model's footprint; no flag changes it
    request: Request
    on_library: bool  # whether a library runs the whole model, and not our executor

    @property
    def task(self) -> Task:
        return Task(self.backend.target, self.job)

    @property
    def is_eager(self) -> bool:
        """Whether the backend is PyTorch on the CPU, and some model of the request is a module."""
        return _is_cpu_pytorch(self.backend) and any(each.spec.module for each in self.request.runs)

    @property
    def may_sum_in_fp16(self) -> bool:
        """Whether it may accumulate in fp16. TensorRT does; other runtimes and our probes use fp32."""
        return self.backend.is_gpu_library and self.backend.facts.isa == "tensorrt"

    @property
    def is_extra(self) -> bool:
        """Whether the model is in `Request.extras`, so that its peak memory is not measured."""
        return any(self.model is each for each in self.request.extras)

    @property
    def refusal(self) -> JobError | None:
        """Why it cannot run, where that is known without trying."""
        if self.backend.error:
            return self.backend.error
        if self.is_eager and not (self.on_library and self.model.retyped in (None, *FLOATS)):
            return JobError("unsupported", "PyTorch itself runs a model only in fp32, bf16 or fp16")
        on_card = self.backend.facts.name == BACKEND and self.backend.is_gpu_library
        if on_card and self.model.precision not in FLOATS:
            return JobError("unsupported", f"PyTorch has no {self.model.precision} kernels for a card")
        if self.job.streams > 1 and self.backend.facts.accelerator:
            return JobError("unsupported", "--streams is for CPUs; to fill an accelerator, raise --batch")
        if self.job.streams > 1 and self.backend.target.cpus is None:
            streams, needed = self.job.streams, self.backend.target.threads
            reason = f"{streams} streams need {needed} CPUs of their own; lower --streams or --threads"
            return JobError("skipped", reason)
        lack = None if self.on_library else self.plan.refusal
        return JobError("unsupported", lack) if lack else None

    def key(self, tier: int, problem: object) -> str:
        job = self.job
        return _record_key(self.backend, tier, problem, job.provider, [job.spec.retyped, job.streams])

    def model_words(self) -> list[str]:
        """Returns the model's command-line arguments. A copy from --quantize uses its original's."""
        spec = (self.model.quantized_from or self.model).spec
        words = [str(spec.module or spec.model), *binding_flags(spec)]
        return words + _flag_words({"batch": spec.batch, "precision": spec.retyped})

    def command(self, name: str) -> str:
        """Returns the command that repeats this case. For a --quantize copy, it times the original too."""
        source = self.model.quantized_from or self.model
        if source.spec.module:
            return self._python_call(name, source)
        words, job, request = self.model_words(), self.job, self.request
        flags: dict[str, object] = {"provider": job.provider}
        if name == "network":
            data = source.scoring and source.scoring.data
            flags |= {
                "streams": job.streams if job.streams > 1 else None,
                "data": data and data.data,
                "labels": data and data.labels,
                "preprocess": data and data.preprocessing,
                "limit": data and data.limit,
                "sustain": request.sustain_seconds,
                "loadgen": ",".join(request.scenarios),
            }
            if data and data.part:  # an original needs it too, as it decides which inputs are scored
                words.append("--quantize")
        words += _flag_words(flags)
        words += _placement_words(self.backend, self.threads, request)
        return shlex.join(["tierbench", name, *words])

    def _python_call(self, name: str, source: Model) -> str:
        """Returns the Python call that repeats this case, since no shell command can name a module."""
        spec, job = source.spec, self.job
        keywords = {
            "backends": [self.backend.target.spec],
            "threads": [self.threads],
            "batches": spec.batch and [spec.batch],
            "precisions": spec.retyped and [spec.retyped],
            "values": dict(spec.values),
            "streams": job.streams > 1 and [job.streams],
            "provider": job.provider,
            "data": source.scoring and source.scoring.data.data,
            "quantize": bool(source.scoring and source.scoring.data.part),
            "seed": self.request.seed,
        }
        given = ", ".join(f"{key}={value!r}" for key, value in keywords.items() if value)
        return f"tierbench.{name}(module, example_inputs=inputs, {given})"


def _is_cpu_pytorch(backend: OpenBackend) -> bool:
    return backend.facts.name == BACKEND and not backend.is_gpu_library


def _flag_words(flags: dict[str, object]) -> list[str]:
    return [word for flag, value in flags.items() if value for word in (f"--{flag}", str(value))]


def _record_key(backend: OpenBackend, tier: int, problem: object, method: str | None, state: object) -> str:
    """Returns a record's key. It omits CPU numbers and a default placement, so machines can be compared."""
    facts = backend.facts
    setup = [facts.device, facts.name, facts.isa, method, backend.cpu_set.threads]
    if not backend.has_default_cpus:
        setup.append(backend.placement)
    return case_key(tier, problem, setup, state)


def _placement_words(backend: OpenBackend, threads: int, request: Request) -> list[str]:
    """Returns the backend, thread, seed, meter and CPU flags that end every record's command."""
    target = backend.target
    thread_flags = [] if backend.facts.accelerator else ["--threads", str(threads)]
    words = ["--backend", target.spec, *thread_flags, "--seed", str(request.seed)]
    if request.meter is not None:
        words += ["--meter", str(request.meter)]
    cpus = backend.cpu_set.cpus
    return [*words, "--cpus", cpu_list_text(cpus)] if cpus and can_pin() else words


def overhead_task(task: Task) -> Task:
    """Returns a task for the smallest problem of the same kind, whose time is the call's overhead."""
    assert isinstance(task.job, KernelJob)
    problem = task.job.problem
    smallest: Problem = GemmProblem(m=1, n=1, k=problem.types.depth_multiple, precision=problem.precision)
    if not problem.macs:  # a pass may be in a type that no product takes
        smallest = GemmProblem(m=1, n=1, k=1)
    if isinstance(problem, ConvProblem):
        smallest = ConvProblem(
            height=1, width=1, channels=1, filters=1, kernel=(1, 1), precision=problem.precision
        )
    return Task(task.target, KernelJob(smallest))


class KernelTerm(NamedTuple):
    """Part of a step's time: `calls` calls of the fastest of these tasks, which differ in algorithm."""

    algorithms: list[Task]
    calls: int


@dataclass(frozen=True)
class PlannedNetwork:
    """A model's plan, with the kernel cases that make up each step."""

    model: Model
    backend: OpenBackend
    cache: Cache
    plan: Plan
    terms: list[list[KernelTerm]]  # by step


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


@dataclass
class Cases:
    """The distinct cases of a run, in the order first asked for."""

    request: Request
    backends: OpenBackends
    progress: Callable[[Progress], None] = lambda _: None
    started: str = field(default_factory=now)
    kernels: dict[Task, KernelCase] = field(default_factory=dict)
    networks: list[PlannedNetwork] = field(default_factory=list)
    runs: dict[Task, Run] = field(default_factory=dict)
    probes: list[Task] = field(default_factory=list)
    # Sets of workers that take turns, if not all fit in memory at once.
    worker_sets: Sequence[set[Target]] = ()
    reserved_bytes: int = 0  # for workers that are not open yet
    scaling_only: set[Target] = field(default_factory=set)  # workers that run only the scaling curve's probes
    on_library_threads: set[Target] = field(default_factory=set)  # workers that `on_default_threads` added

    @property
    def tasks(self) -> list[Task]:
        overheads = map(overhead_task, self.kernels)
        return list(dict.fromkeys([*self.runs, *self.kernels, *overheads, *self.probes]))

    def tasks_by_name(self, names: Iterable[str]) -> list[Task]:
        by_name = {task.name: task for task in (*self.runs, *self.kernels, *self.probes)}
        return [by_name[name] for name in names]

    def reporting(self, phase: str, items: Sequence[_Item]) -> Iterator[_Item]:
        """Yields the items, and reports the progress before each."""
        for index, item in enumerate(items):
            self.progress(Progress(phase, index / len(items)))
            yield item

    def add_kernel(
        self, subject: ProblemToTime, backend: OpenBackend, cache: Cache, skipped: Sequence[str] = ()
    ) -> list[Task]:
        """Adds a case for each of the backend's algorithms but `skipped`, and returns their tasks."""
        offered = backend.facts.capabilities.algorithms.get(subject.problem.precision, ())
        wanted = self.request.algorithms
        # If none of the requested algorithms is offered, the case is kept and reported as unsupported.
        chosen: Sequence[str | None] = [name for name in offered if name in wanted] or wanted or offered
        tasks = []
        for algorithm in [name for name in chosen if name not in skipped] if offered else [None]:
            job = KernelJob(subject.problem, algorithm, cache if subject.problem.weights else "warm")
            case = KernelCase(backend, job, subject.batch, self.request)
            self.kernels.setdefault(case.task, case).names[subject.name] = None
            tasks.append(case.task)
        return tasks

    def on_default_threads(self, backends: Sequence[OpenBackend], precision: str) -> list[OpenBackend]:
        """Returns the backends, plus each library on its own default thread count where that is lower."""
        host, found = self.backends.host, []
        for backend in backends:
            found.append(backend)
            if self.request.library_threads and not self.request.threads and backend.facts.device == "cpu":
                count = default_threads(backend.facts.name, host, precision)
                if count < backend.target.threads:
                    found.append(self.backends.open(backend.target.spec, cpu_set(host, count)))
                    self.on_library_threads.add(found[-1].target)
        return found

    def add_network(self, model: Model, backend: OpenBackend, with_kernels: bool = True) -> None:
        """Plans the model for each cache state, and adds the kernels of its steps."""
        graph = as_computed(model.graph, _vendor_float_type(model, backend, self.request))
        plan = make_plan(widen_small_floats(graph), backend.facts.capabilities)
        with_passes = bool(self.request.runs) and not (backend.is_simulated or backend.is_library)

        def terms(step: PlanStep, cache: Cache) -> Iterator[KernelTerm]:
            # Only a recurrent layer's first time step finds its weights cold.
            reused = step.kind == "recurrent" and cache == "cold" and not self.request.caches
            for work in _timed_alone(step, with_passes) if with_kernels else ():
                subject = ProblemToTime(step.name, work.problem, model.graph.batch)
                own_cache = cache if work.problem.macs else "warm"  # a gather reads little of its table
                yield KernelTerm(self.add_kernel(subject, backend, own_cache), 1 if reused else work.calls)
                if reused and work.calls > 1:
                    yield KernelTerm(self.add_kernel(subject, backend, "warm"), work.calls - 1)

        for cache in self.request.caches or [_cache_for_footprint(plan, backend.cache_bytes)]:
            by_step = [list(terms(step, cache)) for step in plan.steps]
            self.networks.append(PlannedNetwork(model, backend, cache, plan, by_step))


def _timed_alone(step: PlanStep, with_passes: bool) -> list[Work]:
    """Returns the kernels of a step that tier 1 times.

    Products are timed without their epilogues. Fused attention and norms are timed where the backend has
    them, and `with_passes` so is every other kernel, so that each layer of tier 2 has a time to compare with.
    """
    own = [launch.problem for launch in step.launches if launch.layers and not launch.fallback]
    products = [each for each in step.work if is_product(each.problem)]
    if products and not any(isinstance(problem, AttentionProblem) for problem in own):
        return [Work(replace(each.problem, epilogue=None), each.calls) for each in products]
    return [
        Work(problem) for problem in own if with_passes or problem.macs or isinstance(problem, NormProblem)
    ]


@contextlib.contextmanager
def open_cases(
    request: Request, progress: Callable[[Progress], None] | None, meter: Meter | None = None
) -> Iterator[Cases]:
    """Yields an empty `Cases`, whose workers end with the block. `meter` overrides the request's meter."""
    meter = meter or open_meter(None if request.meter is None else Path(request.meter))
    with WorkerPool(request.seed, request.timeout_seconds) as pool:
        backends = OpenBackends(pool, chosen_host(request.cpus, request.threads), meter, request.provider)
        cases = Cases(request, backends, progress or (lambda _: None))
        cases.progress(Progress("starting workers", 0))
        yield cases


def list_cases(cases: Cases) -> None:
    """Adds the cases that the request asks for. Raises InputError before anything is measured."""
    request, backends = cases.request, cases.backends
    cpu_sets = [cpu_set(backends.host, count) for count in request.threads or ["all"]]
    if request.gemm_only:  # the main backends are listed first
        backends.open_all(request.backends, cpu_sets)
    gemm_only = [
        each for each in backends.open_all(request.gemm_only, cpu_sets, named=False) if not each.error
    ]
    # An accelerator's own backend and its vendor's runtimes run the networks too, though listed as GEMM-only.
    on_accelerators = [each for each in gemm_only if each.facts.accelerator]
    also_run_networks = [
        each for each in on_accelerators if each.is_gpu_library or backends.prober(each) is each
    ]
    gemm_only = [each for each in gemm_only if not (each.is_gpu_library and each.is_runtime_only)]
    specs = [*request.backends, *(each.target.spec for each in also_run_networks)]
    main = backends.open_all(specs, cpu_sets) if request.models or request.subjects else []
    _add_runs(cases, specs)
    if request.tune_trials and not any(each.error or each.facts.capabilities.tunable for each in main):
        raise InputError(f"--tune: {', '.join(specs)} cannot be tuned; add --backend tvm")
    _check_algorithms(request.algorithms, main)

    # A runtime without kernels is reported as unsupported only where kernels are all that was asked for.
    with_kernels = [each for each in main if not (cases.runs and each.is_runtime_only)]
    for model in request.models:
        for backend in cases.on_default_threads(main, model.precision):
            cases.add_network(model, backend, not (cases.runs and backend.is_runtime_only))
    for subject in request.subjects:
        for backend in cases.on_default_threads([*with_kernels, *gemm_only], subject.problem.precision):
            for cache in request.caches or ["warm"]:
                cases.add_kernel(subject, backend, cache)
    if request.models and not cases.kernels and not cases.runs:
        graph = request.models[0].graph
        unknown = ", ".join(sorted({node.operator for node in graph.uncounted}))
        cause = f" that can be counted ({unknown} cannot)" if unknown else " to time"
        raise InputError(
            f"{graph.name}: has no convolution or matrix product{cause}; `inspect` lists its layers"
        )
    used = [*main, *gemm_only, *(case.backend for case in cases.kernels.values())]
    used += [run.backend for run in cases.runs.values() if not run.refusal]
    _add_probes(cases, list({backend.target: backend for backend in used}.values()))


def _check_algorithms(wanted: Sequence[str], backends: Sequence[OpenBackend]) -> None:
    lists = (names for backend in backends for names in backend.facts.capabilities.algorithms.values())
    offered = sorted({name for names in lists for name in names})
    for name in wanted:
        if name not in offered:
            choice = f"choose from {', '.join(offered)}" if offered else "these backends offer no choice"
            raise InputError(f"--algorithm: unknown algorithm {name!r}; {choice}")


def _add_probes(cases: Cases, used: Sequence[OpenBackend]) -> None:
    """Adds the probes for these backends' roofs, in every precision that a case may compute in."""
    probers = list(filter(None, map(cases.backends.prober, used)))
    probers += [
        cases.backends.open(prober.target.spec, cpu_set(cases.backends.host, count))
        for prober in probers
        for count in cases.request.roof_threads
    ]
    probers.sort(key=lambda prober: prober.target.threads)
    precisions = {case.arithmetic for case in cases.kernels.values() if case.job.problem.macs}
    for run in cases.runs.values():
        layer_precisions = {layer.precision for layer in run.model.graph.layers if layer.macs}
        precisions |= (
            layer_precisions.union(*map(wider_precisions, layer_precisions))
            if run.on_library
            else layer_precisions
        )
        if run.may_sum_in_fp16 or (run.on_library and any(map(is_weight_only, run.model.graph.layers))):
            precisions.add("int8")
        precisions.update(filter(None, [_vendor_float_type(run.model, run.backend, run.request)]))
    cases.probes = cases.backends.probe_tasks(probers, precisions)


def _add_runs(cases: Cases, specs: Sequence[str]) -> None:
    """Adds the whole networks. A model that is given twice, under whatever names, runs once."""
    request, host = cases.request, cases.backends.host
    runs: dict[str, Run] = {}
    for model in (*request.runs, *request.extras):
        profiled = any(model.spec == other.spec for other in request.models)
        for count, streams in itertools.product(request.threads or ["all"], request.streams or [1]):
            threads = max(1, host.threads // streams) if count == "all" else int(count)  # of each stream
            backends = cases.backends.open_all(specs, [cpu_set(host, threads * streams)])
            for backend in cases.on_default_threads(backends, model.precision) if streams == 1 else backends:
                run = plan_run(model, backend, request, streams, profiled)
                skips_extras = run.is_eager or backend.is_gpu_library or backend.facts.name == "litert"
                if not (run.is_extra and skips_extras):
                    runs.setdefault(run.key(3, model.graph.digest), run)
    cases.runs = {run.task: run for run in runs.values()}


def plan_run(model: Model, backend: OpenBackend, request: Request, streams: int, profiled: bool) -> Run:
    graph = model.graph
    # The reference holds every tensor as fp32, however narrow the model's own types are.
    constants = {
        each.name: each.size for layer in graph.layers for each in (*layer.matrices, *layer.constants)
    }
    largest = max(
        (each.size for layer in graph.layers for each in (*layer.inputs, *layer.outputs)), default=0
    )
    on_library = backend.is_library or (_is_cpu_pytorch(backend) and runs_in_pytorch(model.spec))
    halves = half_floats(graph)
    # A float model that is retyped to 16 bits still computes the same function, from the same weights.
    only_rounded = (
        model.retyped in HALF_FLOATS
        and model.spec.format.has_onnx
        and is_unquantized(replace(model.spec, retyped=None).graph())
    )
    plan = make_plan(graph, backend.facts.capabilities)
    # Its record must say how much of the time is ONNX Runtime's.
    profiled |= bool(not on_library and plan.program and plan.program.delegated)
    job = NetworkJob(
        spec=model.spec,
        ops=2 * graph.macs,
        weight_bytes=4 * sum(constants.values()),
        activation_bytes=4 * _LIVE_TENSORS * largest,
        provider=_provider(model, backend, request),
        streams=streams,
        profiled=profiled and streams == 1,
        has_reference=on_library or not model.retyped or only_rounded,
        half_floats=halves if halves in backend.facts.capabilities.fusions else None,
        compile_seconds=_TUNING_SECONDS * backend.is_gpu_library,
        identity=f"{graph.name} {graph.digest} {model.retyped} {streams}",
    )
    threads = 1 if backend.facts.accelerator else backend.target.threads // streams
    return Run(
        model,
        backend,
        job,
        threads,
        plan,
        _cache_for_footprint(plan, backend.cache_bytes // streams),
        request,
        on_library,
    )


def _provider(model: Model, backend: OpenBackend, request: Request) -> str | None:
    if backend.facts.name != providers.BACKEND:
        return None
    if not backend.is_gpu_library:
        return request.provider
    in_fp16 = not model.retyped and deployed_floats(model.graph, None) == "fp16"
    return providers.card_provider(backend.target.spec.partition(":")[2], request.provider, in_fp16)


def _vendor_float_type(model: Model, backend: OpenBackend, request: Request) -> str | None:
    """Returns the float type that a vendor's GPU runtime is asked to use, or None for the model's own."""
    if not backend.is_gpu_library:
        return None
    if provider := _provider(model, backend, request):
        return providers.choose_provider(provider).floats(model.graph, model.retyped)
    return deployed_floats(model.graph, model.retyped)


def as_computed(graph: Graph, floats: str | None) -> Graph:
    """Returns the graph retyped to `floats`, the type to which a library converts its float tensors."""
    return retype(graph, floats) if floats and floats in FLOATS and floats != graph.precision else graph


def _cache_for_footprint(plan: Plan, cache_bytes: int) -> Cache:
    return "cold" if plan.footprint_bytes > cache_bytes else "warm"
