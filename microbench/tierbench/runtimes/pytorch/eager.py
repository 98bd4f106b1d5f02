"""Runs a user's own PyTorch module eagerly, in eval and inference mode."""

import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from tierbench.errors import InputError
from tierbench.graph import Graph, Layer
from tierbench.models.feeds import feeds, generated_inputs
from tierbench.models.pytorch.calls import Call, module_of, tensors_in
from tierbench.models.spec import ModelSpec
from tierbench.runtimes.pytorch.operators import FLOAT_TYPES, Tensor
from tierbench.runtimes.session import Session, SessionFacts
from tierbench.runtimes.steps import StepFacts
from tierbench_kernels.backend import Options
from tierbench_kernels.precision import HALF_FLOATS, Array

_EAGER_NOTE = "torch ran the module itself: eager, in eval and inference mode, neither compiled nor exported"
_AUTOCAST_NOTE = "it ran under torch.autocast, since its code fails once its weights are converted to 16 bits"
_ROOT_STEP_NAME = "forward"


class EagerSession(Session):
    """Runs the module on the CPU. A step is one submodule's `forward`, excluding the steps inside it."""

    def __init__(self, options: Options, spec: ModelSpec, seed: int) -> None:
        self._threads, self._names = options.threads, [feed.name for feed in feeds(spec)]
        self._dtype = FLOAT_TYPES.get(spec.retyped or "")  # of its weights and inputs, if they are converted
        self._autocast_dtype: torch.dtype | None = None
        try:
            called = self._start(spec, seed)
        except RuntimeError:  # as when its code makes fp32 tensors, and multiplies them by its weights
            if spec.retyped not in HALF_FLOATS:
                raise
            self._dtype, self._autocast_dtype = None, self._dtype
            called = self._start(spec, seed)
        steps = _steps(spec.graph(), self._modules, called)
        self._timed = list(steps)
        self.facts = SessionFacts(
            variant="eager, autocast" if self._autocast_dtype else "eager",
            steps=tuple(replace(step, precision=spec.retyped) for step in steps.values()),
            notes=(_EAGER_NOTE, _AUTOCAST_NOTE) if self._autocast_dtype else (_EAGER_NOTE,),
            floats=spec.retyped,
        )

    def _start(self, spec: ModelSpec, seed: int) -> list[str]:
        """Loads the module and runs it once. Returns the names of the modules that were called."""
        self._call = _load_call(spec)
        if self._dtype:
            self._call.module.to(self._dtype)
        self._modules = dict(self._call.module.named_modules())
        self.load(generated_inputs(spec, seed))
        return list(self._own_seconds(list(self._modules)))

    def load(self, inputs: Sequence[Array]) -> None:
        torch.set_num_threads(self._threads)
        tensors = {
            name: torch.from_numpy(each.copy()) for name, each in zip(self._names, inputs, strict=True)
        }
        for name, tensor in tensors.items():
            if self._dtype and tensor.is_floating_point():
                tensors[name] = tensor = tensor.to(self._dtype)
            if tensor.dim() == 4 and not (example := self._call.leaves[name]).is_contiguous():
                is_last = example.is_contiguous(memory_format=torch.channels_last)
                tensors[name] = tensor.contiguous(memory_format=torch.channels_last) if is_last else tensor
        self._args, self._keywords = self._call.arguments(tensors)

    def compute(self) -> None:
        self._result = None  # free it first, so that the next result reuses the same warm memory
        with torch.inference_mode(), self._autocast():
            self._result = self._call.module(*self._args, **self._keywords)

    def fetch(self) -> list[Array]:
        converted = self._dtype or self._autocast_dtype
        tensors = (each.float() if each.dtype == converted else each for each in tensors_in(self._result))
        return [tensor.detach().numpy() for tensor in tensors]

    def profile(self) -> list[float]:
        seconds = self._own_seconds(self._timed)
        return [seconds.get(name, 0.0) for name in self._timed]

    def _autocast(self) -> AbstractContextManager[object]:
        return torch.autocast("cpu", self._autocast_dtype) if self._autocast_dtype else nullcontext()

    def _own_seconds(self, names: Sequence[str]) -> dict[str, float]:
        """Runs once, and returns each called module's own seconds, in the order that they first finish."""
        seconds: dict[str, float] = defaultdict(float)
        child_seconds = [0.0]

        def timed(name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
            def run(*args: Any, **keywords: Any) -> Any:
                child_seconds.append(0.0)
                start = time.perf_counter()
                result = forward(*args, **keywords)
                spent = time.perf_counter() - start
                seconds[name] += spent - child_seconds.pop()
                child_seconds[-1] += spent
                return result

            return run

        with _wrapped_forwards({name: self._modules[name] for name in names}, timed):
            self.compute()
        return seconds


class PlacedModule:
    """The module on a card, with its floats in the type `floats`, or in their own if that is None."""

    variant = "the module itself"

    def __init__(self, spec: ModelSpec, place: torch.device, floats: str | None) -> None:
        self._call, self._graph, self._feeds = _load_call(spec), spec.graph(), feeds(spec)
        self._place, self._floats, self._dtype = place, floats, FLOAT_TYPES.get(floats or "")
        self._call.module.to(device=place, dtype=self._dtype)
        self._modules = dict(self._call.module.named_modules())
        self._steps: dict[str, StepFacts] = {}

    @property
    def steps(self) -> tuple[StepFacts, ...]:
        return tuple(replace(step, precision=self._floats) for step in self._steps.values())

    def new_inputs(self) -> list[Tensor]:
        examples = [(feed.shape, self._call.leaves[feed.name]) for feed in self._feeds]
        return [
            each.new_empty(shape, dtype=self._dtype if each.is_floating_point() else None, device=self._place)
            for shape, each in examples
        ]

    def tune(self, inputs: Sequence[Tensor], seconds_of: object) -> None:
        """Runs once to find the steps and a memory format that works.

        In 16 bits it tries channels last first, which fails if the module's code views tensors as channels
        first. It keeps the first format that works, so it ignores `seconds_of`, the timer with which other
        programs choose among their variants.
        """
        formats = [torch.channels_last] * ((self._floats or self._graph.precision) != "fp32")
        for format in (*formats, torch.contiguous_format):
            for weights in (each for each in self._call.module.parameters() if each.dim() == 4):
                weights.data = weights.data.clone(memory_format=format)
            try:
                ends: list[str] = []
                self._run(inputs, list(self._modules), ends.append)
            except torch.cuda.OutOfMemoryError:
                raise
            except Exception as error:  # the module's own code may raise anything
                cause = str(error).strip().partition("\n")[0]
            else:
                self._steps = _steps(self._graph, self._modules, _unique_by_last_occurrence(ends))
                return
        raise NotImplementedError(f"the module itself fails on the card: {cause}")

    def __call__(self, inputs: Sequence[Tensor], mark: Callable[[int], object] | None = None) -> list[Tensor]:
        """Runs the module.

        `mark` is called with a step's number whenever control leaves that step's own code.
        """
        numbers = {name: number for number, name in enumerate(self._steps)} if mark else {}
        return self._run(inputs, numbers, lambda name: mark and mark(numbers[name]))

    def _run(
        self, inputs: Sequence[Tensor], names: Collection[str], end: Callable[[str], object]
    ) -> list[Tensor]:
        running: list[str] = []

        def marking(name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
            def run(*args: Any, **keywords: Any) -> Any:
                if running:
                    end(running[-1])
                running.append(name)
                result = forward(*args, **keywords)
                end(running.pop())
                return result

            return run

        args, keywords = self._call.arguments(dict(zip((f.name for f in self._feeds), inputs, strict=True)))
        with _wrapped_forwards({name: self._modules[name] for name in names}, marking):
            return list(tensors_in(self._call.module(*args, **keywords)))


def _unique_by_last_occurrence(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(reversed(names)))[::-1]


@contextmanager
def _wrapped_forwards(
    modules: Mapping[str, Any], wrap: Callable[[str, Callable[..., Any]], Callable[..., Any]]
) -> Iterator[None]:
    """Wraps each `forward`, because a hook would turn off the fused path of PyTorch's transformer layers."""
    originals = {name: vars(module).get("forward") for name, module in modules.items()}
    for name, module in modules.items():
        vars(module)["forward"] = wrap(name, module.forward)
    try:
        yield
    finally:
        for name, forward in originals.items():
            del vars(modules[name])["forward"]
            if forward:
                vars(modules[name])["forward"] = forward


def _steps(graph: Graph, modules: Mapping[str, Any], called: Collection[str]) -> dict[str, StepFacts]:
    """Returns a step for each called module that does some of the work, by the module's name."""
    layers: dict[str, list[Layer]] = defaultdict(list)
    for layer in graph.layers:
        owner = module_of(layer.name)
        while owner and owner not in called:  # PyTorch may run a parent as one fused operator
            owner = owner.rpartition(".")[0]
        layers[owner].append(layer)
    # The export folds a batch norm into its convolution, so it has no layer, but PyTorch runs it.
    timed = [name for name in called if not name or layers[name] or _is_batch_norm(modules[name])]
    return {name: _step(name, modules[name], layers[name]) for name in timed}


def _load_call(spec: ModelSpec) -> Call:
    assert spec.module
    if spec.module.unpicklable:
        raise InputError(f"the module cannot be pickled for a worker ({spec.module.unpicklable})")
    call: Call = pickle.loads(spec.module.call_path.read_bytes())  # written by this very run
    return call


def _is_batch_norm(module: Any) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


def _step(name: str, module: Any, layers: Sequence[Layer]) -> StepFacts:
    main = max(layers, key=lambda layer: (layer.macs, layer.kind != "view"), default=None)
    kind = main.kind if main else "norm" if name else "view"
    names = tuple(layer.name for layer in layers)
    return StepFacts(name or _ROOT_STEP_NAME, kind, names, f"eager {type(module).__name__}")
