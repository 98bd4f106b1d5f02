"""The executor: a session that runs a network as a list of bound kernel calls."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, islice, starmap
from typing import TYPE_CHECKING

import numpy as np

from tierbench.graph import Graph, Value, Weights, original_names
from tierbench.plan import Launch, Stored
from tierbench.plan.launches import Delegated
from tierbench.runtimes.executor.constants import PlanConstants
from tierbench.runtimes.executor.model_types import copy_as
from tierbench.runtimes.executor.wiring import Action, Phase, Slot, Wiring
from tierbench.runtimes.session import Session, SessionFacts
from tierbench.runtimes.steps import DELEGATED, StepFacts
from tierbench_kernels import reference
from tierbench_kernels.backend import PACKED, Backend, Call, Constants, Format, Step
from tierbench_kernels.backends.host import HostBackend
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import Operand
from tierbench_kernels.registry import open_backend

if TYPE_CHECKING:
    from tierbench.runtimes.executor.delegate import Delegate

_MAX_REASONS = 3  # for one step
_PHASES: tuple[Phase, ...] = ("load", "compute", "fetch")
_LEAST_STEP_SHARE = 0.1  # subtracting the clock's overhead leaves a step at least this share of its time
_MIXED_NOTE = (
    "Some steps run on the CPU, so its compute latency is by the host's clock, with the transfers between."
)


class _RefusedError(NotImplementedError):
    """A kernel refused a launch that its capabilities allowed."""

    def __init__(self, launch: Launch, reason: str) -> None:
        operator = launch.layers[0].operator if launch.layers else launch.problem.kind
        super().__init__(f"cannot run {operator} {launch.name!r}: {reason}")
        self.step, self.reason = launch.step, reason


class Executor(Session):
    """Runs a network on a kernel backend.

    Kernels that the backend lacks run on `native`, and nodes that `native` lacks too run in ONNX Runtime.
    """

    def __init__(self, backend: Backend, graph: Graph, seed: int = 0) -> None:
        self._backend, self._native = backend, backend if backend.name == "native" else None
        while True:
            try:
                self._build(graph, seed)
                return
            except _RefusedError as error:
                graph, subgraphs = self.plan.graph, self.plan.graph.subgraphs
                if subgraphs is None or error.step is None or error.step in dict(subgraphs.refused):
                    raise NotImplementedError(str(error)) from None
                graph = replace(graph, subgraphs=subgraphs.refusing({error.step: error.reason}))

    def _build(self, graph: Graph, seed: int) -> None:
        backend = self._backend
        self._constants = partial(PlanConstants, graph, seed, backend.capabilities)
        source = self._constants()
        self.plan, self._program = source.plan, source.program
        host = backend if isinstance(backend, HostBackend) else self._native_backend()
        assert isinstance(host, HostBackend)
        self._wiring = wiring = Wiring(host)
        self._launches: dict[Action, Launch] = {}
        self._slots = {
            stored.name: wiring.given(value.shape, stored.element, "load")
            for value, stored in zip(graph.inputs, self._program.inputs, strict=True)
        }
        self._constant_inputs: dict[Stored, Slot] = {}
        self._delegates: dict[Action, Delegate] = {}
        steps = self._add_steps(source, seed)  # not kept, since one may refer to its unpacked weights
        sized = [(value, stored) for value in graph.outputs if (stored := self._program.outputs[value.name])]
        results = [
            wiring.result(value.name, self._slots[stored.name], value.shape) for value, stored in sized
        ]
        wiring.finish(results)
        for stored, slot in self._constant_inputs.items():
            slot.tensor[...] = source.input_values(stored, slot.tensor.size).reshape(slot.shape)
        for call in wiring.calls["constant"]:
            call()
        self._inputs: list[Array] = [self._slots[stored.name].tensor for stored in self._program.inputs]
        self._outputs = [(value, slot.tensor) for (value, _), slot in zip(sized, results, strict=True)]
        self._calls = wiring.calls["compute"]
        self._actions = [action for action in wiring.actions if action.output.phase == "compute"]
        self._asynchronous = backend.accelerator is not None and backend.basis == "measured"
        self._mixed = self._asynchronous and not all(map(self._on_device, self._actions))
        self._run_calls = list(map(self._recorded_calls, _PHASES))
        self._load_calls, self._compute_calls, self._fetch_calls = self._run_calls
        whole = [call for phase in _PHASES for call in wiring.calls[phase]]
        if wiring.queued and (replay := backend.record(whole)):  # one launch, with the copies in it
            self._run_calls = [[replay]]
        delegated_macs = sum(layer.macs for step in self._program.delegated for layer in step.layers)
        share = delegated_macs / max(self._program.graph.macs, 1)
        self.facts = SessionFacts(
            variant="mostly onnxruntime" if share > 0.5 else backend.isa or backend.name,
            device=backend.device,
            steps=tuple(self._step_facts(action, steps) for action in self._actions),
            compile_seconds=sum(step.compile_seconds for step in steps.values()),
            notes=(*source.notes, *[_MIXED_NOTE] * self._mixed, *_delegated_macs_notes(share, backend.name)),
        )

    def load(self, inputs: Sequence[Array]) -> None:
        self._copy_inputs(inputs)
        for call in self._load_calls:
            call()

    def compute(self) -> None:
        for call in self._compute_calls:
            call()

    def fetch(self) -> list[Array]:
        for call in self._fetch_calls:
            call()
        return self._results()

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        self._copy_inputs(inputs)
        for calls in self._run_calls:
            for call in calls:
                call()
        return self._results()

    def _copy_inputs(self, inputs: Sequence[Array]) -> None:
        if self._wiring.queued:
            self._backend.wait()  # the previous inputs may still be being copied
        for value, given, memory in zip(self.plan.graph.inputs, inputs, self._inputs, strict=True):
            if given.shape != memory.shape:
                raise ValueError(
                    f"input {value.name!r} must have the shape {memory.shape}, not {given.shape}"
                )
            copy_as(value.name, given, memory)

    def _results(self) -> list[Array]:
        self._backend.wait()
        results = {value.name: _in_model_type(value, memory) for value, memory in self._outputs}
        for delegate in self._delegates.values():
            if delegate.step.unsized:
                results |= delegate.unsized_outputs()
        return [results[name] for name in self._program.outputs]

    def time(self, runs: int) -> float:
        if self._mixed:
            return self._backend.time_on_host([self.compute] * runs)
        # A device may record and replay calls, so pass it the steps' current calls: loading rebinds some.
        return self._backend.time(self._calls * runs if self._asynchronous else [self.compute] * runs)

    def profile(self) -> list[float]:
        if not self._asynchronous:
            return [
                action.clock.time((call,)) for action, call in zip(self._actions, self._calls, strict=True)
            ]
        # Steps share buffers, so each of the two passes goes through the whole network in order.
        segments = [
            (self._backend.time if on_device else self._backend.time_on_host, list(indices))
            for on_device, indices in groupby(
                range(len(self._calls)), lambda at: self._on_device(self._actions[at])
            )
        ]
        together = [timer([self._calls[at] for at in indices]) for timer, indices in segments]
        alone = [[timer([self._calls[at]]) for at in indices] for timer, indices in segments]
        return [
            seconds for pair in zip(alone, together, strict=True) for seconds in _without_clock_cost(*pair)
        ]

    def device_seconds(self, timer: Callable[[Sequence[Call]], float]) -> Iterator[float]:
        """Runs once, and yields each step's time on the backend as it ends. Steps on the host yield 0."""
        for action in self._actions:
            call = self._calls[action.position]
            if self._on_device(action):
                yield timer([call])
            else:
                call()
                yield 0.0

    def _on_device(self, action: Action) -> bool:
        return action.clock is self._backend and action.transfer is None and action not in self._delegates

    def _recorded_calls(self, phase: Phase) -> list[Call]:
        """Returns a phase's calls, with one replay in place of each sequence that the device can record."""
        wiring = self._wiring
        actions = [action for action in wiring.actions if action.output.phase == phase]
        if any(slot.uploaded and slot.phase != "constant" for action in actions for slot in action.inputs):
            return wiring.calls[phase]  # not a copy, since each upload rebinds some of its calls
        calls: list[Call] = []
        for on_device, group in groupby(actions, lambda each: wiring.queued or not wiring.needs_host(each)):
            segment = [wiring.calls[phase][action.position] for action in group]
            replay = self._backend.record(segment) if on_device and len(segment) > 1 else None
            calls += [replay] if replay else segment
        return calls

    def check_steps(self) -> str | None:
        """Runs on the loaded inputs, and reports the first step whose output is wrong for its inputs."""
        constants = iter(self._constants())
        for action in self._wiring.actions:
            self._wiring.calls[action.output.phase][action.position]()
            if action in self._launches:
                problem = self._launches[action].problem
                inputs = list(map(_downloaded, action.inputs, problem.inputs))
                answer = reference.answer(problem, inputs, next(constants))
                if fault := answer.mismatch(_downloaded(action.output, problem.output)):
                    return f"{action.name} ({problem.precision} {problem.kind} {problem}): {fault}"
        return None

    def _step_facts(self, action: Action, steps: Mapping[Action, Step]) -> StepFacts:
        written_bytes = action.output.plain_bytes
        if action.transfer:
            return StepFacts(action.name, "transfer", (), action.transfer, 0, 0, written_bytes, written_bytes)
        if action in self._delegates:
            return _delegated_facts(self._delegates[action].step, action, self.plan.graph.retyped is not None)
        launch, step = self._launches[action], steps[action]
        if step.output.layout == PACKED:
            written_bytes = launch.problem.output.dense_bytes
        return StepFacts(
            name=launch.name,
            kind=launch.kind,
            layers=original_names(launch.layers),
            variant=step.variant,
            executed_ops=step.executed_ops,
            weight_bytes=step.weight_bytes,
            read_bytes=step.activation_bytes - written_bytes,
            written_bytes=written_bytes,
            fallback=launch.fallback,
        )

    def _native_backend(self) -> Backend:
        if self._native is None:
            self._native = open_backend("native", self._backend.options.threads, self._backend.options.cpus)
        return self._native

    def _add_steps(self, source: PlanConstants, seed: int) -> dict[Action, Step]:
        """Adds the launches and the delegated steps in running order, and returns the launches' steps."""
        program, steps = self._program, dict[Action, Step]()
        launches = zip(program.launches, source, strict=True)
        if program.delegated:
            assert program.graph.open_weights
            weights = program.graph.open_weights(seed)
            for delegated in program.delegated:
                steps.update(starmap(self._add_launch, islice(launches, delegated.position - len(steps))))
                self._add_delegated(delegated, weights)
        steps.update(starmap(self._add_launch, launches))
        return steps

    def _add_delegated(self, step: Delegated, weights: Weights) -> None:
        from tierbench.runtimes.executor.delegate import Delegate  # ONNX Runtime is slow to import

        delegate = Delegate(step, self._program.graph, weights, self._backend.options)
        inputs = [(self._slots[stored.name], value.shape) for value, stored in step.inputs]
        outputs = {
            stored.name: self._wiring.given(value.shape, stored.element, "compute")
            for value, stored in step.outputs
        }
        self._slots |= outputs
        action = self._wiring.host_step(step.lead.name, inputs, list(outputs.values()), delegate.bind)
        self._delegates[action] = delegate

    def _add_launch(self, launch: Launch, constants: Constants) -> tuple[Action, Step]:
        """Prepares a launch on its backend, and wires it to its inputs."""
        backend = self._native_backend() if launch.fallback else self._backend
        try:
            step = self._prepare(backend, launch, constants)
        except NotImplementedError as error:  # capabilities do not cover every refused shape
            if backend is self._native or self._touches_packed(launch):
                raise _RefusedError(launch, str(error)) from None
            return self._add_launch(replace(launch, fallback=str(error)), constants)
        inputs = []
        for stored, operand in zip(launch.inputs, launch.problem.inputs, strict=True):
            if stored.constant:
                if stored not in self._constant_inputs:
                    self._constant_inputs[stored] = self._wiring.given(
                        operand.shape, stored.element, "constant"
                    )
                slot = self._constant_inputs[stored]
            else:
                slot = self._slots[stored.name]
            inputs.append((slot, operand.shape))
        phase: Phase = "load" if launch.loading else "compute"
        action = self._wiring.step(launch.name, backend, step, inputs, launch.problem.output, phase)
        self._slots[launch.output.name] = action.output
        self._launches[action] = launch
        return action, step

    def _touches_packed(self, launch: Launch) -> bool:
        return not self._program.packed.isdisjoint((launch.inputs[0].name, launch.output.name))

    def _prepare(self, backend: Backend, launch: Launch, constants: Constants) -> Step:
        problem, packed = launch.problem, self._program.packed
        if not self._touches_packed(launch):
            return backend.prepare(problem, constants)

        def format(stored: Stored, operand: Operand) -> Format:
            return Format(operand.element.name, PACKED if stored.name in packed else "plain")

        inputs, output = map(format, launch.inputs, problem.inputs), format(launch.output, problem.output)
        return backend.prepare(problem, constants, inputs=list(inputs), output=output)


def _without_clock_cost(alone: Sequence[float], together_seconds: float) -> list[float]:
    """Removes the clock's cost from steps timed separately, by comparing with their time together."""
    clock_seconds = max(sum(alone) - together_seconds, 0.0) / (len(alone) - 1) if alone[1:] else 0.0
    return [max(seconds - clock_seconds, _LEAST_STEP_SHARE * seconds) for seconds in alone]


def _downloaded(slot: Slot, operand: Operand) -> Array:
    values = np.empty(operand.shape, operand.element.dtype)
    slot.owner.download(slot.tensor, values)
    return values


def _in_model_type(value: Value, memory: Array) -> Array:
    if not (value.integer or value.element == "index") or memory.dtype.name == value.dtype:
        return memory
    result = np.empty(memory.shape, value.dtype)
    copy_as(value.name, memory, result)
    return result


def _delegated_facts(step: Delegated, action: Action, retyped: bool) -> StepFacts:
    reasons = list(dict.fromkeys(step.reasons.values()))
    shown = [*reasons[:_MAX_REASONS], *["and more"] * (len(reasons) > _MAX_REASONS)]
    return StepFacts(
        name=step.lead.name,
        kind=step.lead.kind,
        layers=step.originals,
        variant="onnxruntime",
        read_bytes=sum(slot.plain_bytes for slot in action.inputs),
        written_bytes=sum(slot.plain_bytes for slot in (action.output, *action.other_outputs)),
        fallback=f"{DELEGATED}: {'; '.join(shown)}",
        precision="fp32" if retyped else None,
    )


def _delegated_macs_notes(share: float, backend: str) -> list[str]:
    if not share:
        return []
    verdict = f", so its time says little about {backend}" if share > 0.5 else ""
    return [f"ONNX Runtime computes {100 * share:.3g}% of its MACs{verdict}."]
