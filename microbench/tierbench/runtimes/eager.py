"""A user's own module in PyTorch: eager, in eval and inference mode."""

import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tierbench.errors import InputError
from tierbench.graph import Layer
from tierbench.models.feeds import feeds, generated_inputs
from tierbench.models.pytorch.calls import Call, module_of, tensors_in
from tierbench.models.spec import ModelSpec
from tierbench.runtimes.session import Model, Runtime, Session, SessionFacts
from tierbench.runtimes.steps import StepFacts
from tierbench_kernels.backend import Options
from tierbench_kernels.precision import Array

_NOTE = "torch ran the module itself: eager, in eval and inference mode, neither compiled nor exported"
_OUTERMOST = "forward"


class Eager(Runtime):
    def open(self, model: Model) -> Session:
        return EagerSession(self.options, model.spec, model.seed)


create = Eager


class EagerSession(Session):
    """A step is the time spent in one submodule's `forward`, less that of the steps inside it."""

    def __init__(self, options: Options, spec: ModelSpec, seed: int) -> None:
        self._call, self._threads = _loaded(spec), options.threads
        self._names = [feed.name for feed in feeds(spec)]
        self._modules = dict(self._call.module.named_modules())
        self.load(generated_inputs(spec, seed))
        called = self._own_seconds(list(self._modules))
        layers: dict[str, list[Layer]] = defaultdict(list)
        for layer in spec.graph().layers:
            owner = module_of(layer.name)
            while owner and owner not in called:  # PyTorch may run a parent as one fused operator
                owner = owner.rpartition(".")[0]
            layers[owner].append(layer)
        self._timed = [name for name in called if not name or layers[name] or _is_norm(self._modules[name])]
        steps = tuple(_step(name, self._modules[name], layers[name]) for name in self._timed)
        self.facts = SessionFacts(variant="eager", steps=steps, notes=(_NOTE,))

    def load(self, inputs: Sequence[Array]) -> None:
        torch.set_num_threads(self._threads)
        tensors = {
            name: torch.from_numpy(each.copy()) for name, each in zip(self._names, inputs, strict=True)
        }
        for name, tensor in tensors.items():
            if tensor.dim() == 4 and not (example := self._call.leaves[name]).is_contiguous():
                is_last = example.is_contiguous(memory_format=torch.channels_last)
                tensors[name] = tensor.contiguous(memory_format=torch.channels_last) if is_last else tensor
        self._args, self._keywords = self._call.arguments(tensors)

    def compute(self) -> None:
        self._result = None  # freed first, so that the next takes the same, warm memory
        with torch.inference_mode():
            self._result = self._call.module(*self._args, **self._keywords)

    def fetch(self) -> list[Array]:
        return [tensor.detach().numpy() for tensor in tensors_in(self._result)]

    def profile(self) -> list[float]:
        seconds = self._own_seconds(self._timed)
        return [seconds.get(name, 0.0) for name in self._timed]

    def _own_seconds(self, names: Sequence[str]) -> dict[str, float]:
        """Runs once, and returns each called module's own seconds, in the order that they first finish.

        It wraps `forward`, because a hook would turn off the fused path of PyTorch's transformer layers.
        """
        seconds: dict[str, float] = defaultdict(float)
        inner = [0.0]

        def timed(name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
            def run(*args: Any, **keywords: Any) -> Any:
                inner.append(0.0)
                start = time.perf_counter()
                result = forward(*args, **keywords)
                spent = time.perf_counter() - start
                seconds[name] += spent - inner.pop()
                inner[-1] += spent
                return result

            return run

        own = {name: vars(self._modules[name]).get("forward") for name in names}
        for name in names:
            vars(self._modules[name])["forward"] = timed(name, self._modules[name].forward)
        try:
            self.compute()
        finally:
            for name, forward in own.items():
                del vars(self._modules[name])["forward"]
                if forward:
                    vars(self._modules[name])["forward"] = forward
        return seconds


def _loaded(spec: ModelSpec) -> Call:
    assert spec.module
    if spec.module.unpicklable:
        raise InputError(f"the module cannot be pickled for a worker ({spec.module.unpicklable})")
    call: Call = pickle.loads(spec.module.call_path.read_bytes())  # written by this very run
    return call


def _is_norm(module: Any) -> bool:
    """The export folds a batch norm into its convolution, so it has no layer, but PyTorch runs it."""
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


def _step(name: str, module: Any, layers: Sequence[Layer]) -> StepFacts:
    main = max(layers, key=lambda layer: (layer.macs, layer.kind != "view"), default=None)
    kind = main.kind if main else "norm" if name else "view"
    names = tuple(layer.name for layer in layers)
    return StepFacts(name or _OUTERMOST, kind, names, f"eager {type(module).__name__}")
