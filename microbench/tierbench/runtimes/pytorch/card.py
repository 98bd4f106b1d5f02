"""Runs a whole network in PyTorch on a card, as it is usually deployed: in fp16, tuned, as one CUDA graph."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Protocol

import numpy as np
import torch

from tierbench.errors import InputError
from tierbench.graph.precisions import deployed_floats
from tierbench.models.feeds import generated_inputs
from tierbench.runtimes.pytorch.eager import PlacedModule
from tierbench.runtimes.pytorch.network import Network
from tierbench.runtimes.pytorch.operators import Tensor, declared_type
from tierbench.runtimes.reference import Expected, mismatch
from tierbench.runtimes.session import Model, Session, SessionFacts
from tierbench.runtimes.steps import StepFacts
from tierbench_kernels.backend import Call, Options
from tierbench_kernels.backends.torch import create as create_backend
from tierbench_kernels.backends.torch.card import TorchCardBackend, card_memory, card_settings
from tierbench_kernels.backends.torch.graphs import TimedGraph, TimedWork, trial_seconds
from tierbench_kernels.backends.torch.tensors import from_numpy, to_numpy
from tierbench_kernels.precision import Array

_TRIAL_RUNS = 5
_MIN_SEGMENT_SHARE = 0.1  # subtracting an event's overhead leaves a segment at least this share of its time
_FP16_NOTE = "it ran in fp16, as is usual on a card; --precision fp32 keeps fp32"
_FP32_NOTE = "it ran in fp32, since in fp16 its outputs are too far off"
_NO_GRAPH_NOTE = (
    "its forward waits for the card, so it ran without a CUDA graph, and its times include the host's"
)


class Program(Protocol):
    """A way to run the model: from its graph (`Network`), or as the user's own module (`PlacedModule`)."""

    variant: str

    @property
    def steps(self) -> tuple[StepFacts, ...]: ...

    def new_inputs(self) -> list[Tensor]: ...

    def tune(self, inputs: Sequence[Tensor], seconds_of: Callable[[Call], float]) -> None: ...

    def __call__(
        self, inputs: Sequence[Tensor], mark: Callable[[int], object] | None = None
    ) -> list[Tensor]: ...


class CardSession(Session):
    def __init__(self, options: Options, model: Model) -> None:
        backend = create_backend(options)
        assert isinstance(backend, TorchCardBackend)
        self._index, self._place = backend.index, backend.place
        self._spec, self._seed = replace(model.spec, retyped=None), model.seed
        self._graph = graph = self._spec.graph()
        floats = deployed_floats(graph, model.spec.retyped)
        if floats not in (None, *backend.capabilities.precisions["conv"]):
            offered = ", ".join(backend.capabilities.precisions["conv"])
            raise NotImplementedError(f"PyTorch runs a network on this card in {offered}, not {floats}")
        inputs = generated_inputs(self._spec, model.seed)
        self._pinned_inputs = [from_numpy(values.copy()).pin_memory() for values in inputs]
        self._host_inputs = list(map(to_numpy, self._pinned_inputs))
        start, notes = time.perf_counter(), list[str]()
        with card_memory():
            self._deployed = self._fastest(floats)
            if floats and not model.spec.retyped:
                is_close = self._is_close_to_fp32()
                notes.append(_FP16_NOTE if is_close else _FP32_NOTE)
                if not is_close:
                    floats, self._deployed = "fp32", self._fastest("fp32")
        program, run = self._deployed.program, self._deployed.run
        self._pinned_outputs = [
            torch.empty(tensor.shape, dtype=declared_type(value)).pin_memory()
            for tensor, value in zip(run.result, graph.outputs, strict=True)
        ]
        self._host_outputs = list(map(to_numpy, self._pinned_outputs))
        is_graph = isinstance(run, TimedGraph)
        self.facts = SessionFacts(
            variant=", ".join(filter(None, [program.variant, "CUDA graph" * is_graph])),
            device=backend.device,
            steps=program.steps,
            compile_seconds=time.perf_counter() - start,
            notes=(*notes, *[_NO_GRAPH_NOTE] * (not is_graph)),
            floats=floats,
        )

    def load(self, inputs: Sequence[Array]) -> None:
        for buffer, values in zip(self._host_inputs, inputs, strict=True):
            np.copyto(buffer, values)
        self._upload(self._deployed.inputs)

    def compute(self) -> None:
        self._deployed.run.replay()

    def fetch(self) -> list[Array]:
        for pinned, tensor in zip(self._pinned_outputs, self._deployed.run.result, strict=True):
            pinned.copy_(tensor, non_blocking=True)
        torch.cuda.synchronize(self._index)
        return self._host_outputs

    def time(self, runs: int) -> float:
        return sum(sum(self._deployed.run.seconds()) for _ in range(runs))

    def profile(self) -> list[float]:
        """Times the steps with CUDA events. The events' total overhead is subtracted from them equally."""
        marked, owners = self._deployed.marked
        segments, whole_seconds = marked.seconds(), self.time(1)
        event_seconds = max(sum(segments) - whole_seconds, 0.0) / len(segments)
        seconds = [0.0] * len(self.facts.steps)
        for step, spent in zip(owners, segments, strict=True):
            seconds[step] += max(spent - event_seconds, _MIN_SEGMENT_SHARE * spent)
        return seconds

    def _upload(self, tensors: Sequence[Tensor]) -> None:
        """Copies the inputs to the card, which converts their type and layout."""
        for tensor, pinned in zip(tensors, self._pinned_inputs, strict=True):
            tensor.copy_(pinned, non_blocking=True)

    def _programs(self, floats: str | None, seconds_of: Callable[[Call], float]) -> Iterator["_Ready"]:
        """Yields each program that can run the model, tuned and with its inputs.

        Either may be the faster: a module may call kernels that its export hides, or may lack a fusion.
        """
        graph = self._graph
        # Tensor cores want channels last. In fp32, which format is faster depends on the layers and the card.
        tries_both = (floats or graph.precision) == "fp32" and any(
            each.kind == "conv" for each in graph.layers
        )
        makers: list[Callable[[], Program]] = [
            partial(Network, graph, self._seed, self._place, floats, channels_last)
            for channels_last in ((False, True) if tries_both else (True,))
        ]
        if self._spec.module:
            makers.append(partial(PlacedModule, self._spec, self._place, floats))
        refusals = []
        for make in makers:
            try:
                program = make()
                inputs = program.new_inputs()
                self._upload(inputs)
                program.tune(inputs, seconds_of)
            except (NotImplementedError, InputError) as error:
                refusals.append(str(error))
            else:
                yield program, inputs
        if len(refusals) == len(makers):
            raise NotImplementedError("; ".join(dict.fromkeys(refusals)))

    def _fastest(self, floats: str | None) -> "_Deployed":
        with _inference_settings():
            ready = self._programs(floats, partial(trial_seconds, self._index))
            deployed = [_Deployed(self._index, program, inputs) for program, inputs in ready]
        return min(deployed, key=lambda each: min(sum(each.run.seconds()) for _ in range(_TRIAL_RUNS)))

    def _is_close_to_fp32(self) -> bool:
        """Whether the deployed outputs match an fp32 run.

        A model that overflows fp16 is not deployed in it.
        """
        # cuDNN is off: tuning would be slow, and PyTorch would cache untuned kernels for later fp32 runs.
        with _inference_settings(cudnn=False):
            program, inputs = next(self._programs("fp32", lambda _: 0.0))
            wanted = [tensor.cpu().numpy() for tensor in program(inputs)]
        expected = [Expected("", values, np.zeros(())) for values in wanted]
        return not mismatch(
            [each.cpu().numpy() for each in self._deployed.run.result], expected, floats="fp16"
        )


_Ready = tuple[Program, list[Tensor]]


class _Deployed:
    """A program with its inputs, captured as a CUDA graph if possible."""

    def __init__(self, index: int, program: Program, inputs: list[Tensor]) -> None:
        self._index, self.program, self.inputs = index, program, inputs
        self._is_capturable = not _synchronizes(partial(program, inputs))

        def work(mark: Call) -> list[Tensor]:
            outputs = program(inputs)
            mark()
            return outputs

        self.run = self._timed(work)

    @cached_property
    def marked(self) -> tuple[TimedWork[list[Tensor]], list[int]]:
        """A run that CUDA events divide into segments, and the step that each segment belongs to."""
        owners: list[int] = []

        def work(mark: Call) -> list[Tensor]:
            def end(step: int) -> None:
                owners.append(step)
                mark()

            owners.clear()
            return self.program(self.inputs, end)

        with card_memory():
            return self._timed(work), owners

    def _timed(self, work: Callable[[Call], list[Tensor]]) -> TimedWork[list[Tensor]]:
        def work_for_inference(mark: Call) -> list[Tensor]:
            with _inference_settings():
                return work(mark)

        return (TimedGraph if self._is_capturable else TimedWork)(self._index, work_for_inference)


def _synchronizes(call: Call) -> bool:
    """Whether the call waits for the card, which a CUDA graph cannot capture.

    This is checked first, because a failed capture leaves PyTorch's allocator and generators in a bad state.
    """
    earlier = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode(earlier)
    return False


@contextlib.contextmanager
def _inference_settings(cudnn: bool = True) -> Iterator[None]:
    with torch.no_grad(), card_settings(with_cudnn=cudnn):
        yield
