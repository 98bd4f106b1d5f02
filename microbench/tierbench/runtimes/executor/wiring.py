"""Allocates memory for prepared steps, and inserts a transfer wherever one cannot read another's output."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, get_args

from tierbench.plan.memory import share_buffers
from tierbench_kernels.backend import PACKED, Backend, Call, Format, Step, Tensor
from tierbench_kernels.backends.host import HostBackend
from tierbench_kernels.precision import ELEMENTS
from tierbench_kernels.problem import Operand, Shape

Phase = Literal["constant", "load", "compute", "fetch"]


@dataclass(eq=False)
class Slot:
    """A tensor of the network. It gets its memory, `tensor`, once all the steps are known."""

    owner: Backend
    shape: Shape
    format: Format
    element: str  # the type of its values; the backend's format may store them as another
    phase: Phase  # when it is written
    source: "Slot | None" = None  # the slot that it views or is uploaded from, and may share memory with
    uploaded: bool = False  # it is filled by `Backend.upload`, which returns a new tensor each time
    pinned_by: Backend | None = None  # the device that copies straight to or from this host memory
    tensor: Tensor = None
    # If `uploaded`, the actions to rebind after each upload.
    readers: list["Action"] = field(default_factory=list)

    @property
    def root(self) -> "Slot":
        return self.source.root if self.source else self

    @property
    def plain_bytes(self) -> int:
        return math.prod(self.shape) * ELEMENTS[self.element].dtype.itemsize


@dataclass(eq=False)
class Action:
    """A step's call, or a transfer."""

    name: str
    clock: Backend
    inputs: Sequence[Slot]
    output: Slot
    bind: Callable[[Sequence[Tensor], Tensor], Call] | None
    transfer: Literal["upload", "download"] | None = None
    position: int = 0  # its index among the calls of its phase
    is_pinned_copy: bool = False  # an asynchronous transfer between two fixed buffers
    other_outputs: Sequence[Slot] = ()


class Wiring:
    """Connects steps through slots, then allocates the slots and binds the calls.

    All backends that keep plain arrays share the host's memory, and need no transfers between them.
    """

    def __init__(self, host: HostBackend) -> None:
        self.host = host
        self.actions: list[Action] = []
        self.calls: dict[Phase, list[Call]] = {phase: [] for phase in get_args(Phase)}
        self.queued = False  # all calls are asynchronous, and queued on one device
        self._slots: list[Slot] = []
        self._uploads: dict[tuple[Slot, Shape, Format], Slot] = {}
        self._downloads: dict[Slot, Slot] = {}

    def given(self, shape: Shape, element: str, phase: Phase) -> Slot:
        """Returns a slot in host memory for the caller to fill."""
        return self._add_slot(Slot(self.host, shape, Format(element), element, phase))

    def step(
        self,
        name: str,
        backend: Backend,
        step: Step,
        inputs: Sequence[tuple[Slot, Shape]],
        output: Operand,
        phase: Phase,
    ) -> Action:
        """Adds a step. Each input is a slot, and the shape in which the step takes it."""
        owner = self.host if isinstance(backend, HostBackend) else backend
        slots = [
            self._read(name, slot, owner, shape, format)
            for (slot, shape), format in zip(inputs, step.inputs, strict=True)
        ]
        result = self._add_slot(Slot(owner, output.shape, step.output, output.element.name, phase))
        return self._add_action(Action(name, backend, slots, result, step.bind))

    def host_step(
        self,
        name: str,
        inputs: Sequence[tuple[Slot, Shape]],
        outputs: Sequence[Slot],
        bind: Callable[[Sequence[Tensor], Sequence[Tensor]], Call],
    ) -> Action:
        """Adds a step that reads plain host arrays, and fills any number of `given` slots."""
        slots = [self._read(name, slot, self.host, shape, Format(slot.element)) for slot, shape in inputs]
        first, *others = outputs or [self.given((0,), "int8", "compute")]  # an action's phase is its output's

        def bind_all(tensors: Sequence[Tensor], _: Tensor) -> Call:
            return bind(tensors, [slot.tensor for slot in outputs])

        return self._add_action(Action(name, self.host, slots, first, bind_all, other_outputs=others))

    def result(self, name: str, slot: Slot, shape: Shape) -> Slot:
        """Returns a slot that holds these values as a host array once the fetch calls have run."""
        return self._view(self._on_host(name, slot, "fetch"), shape, Format(slot.element))

    def finish(self, results: Sequence[Slot]) -> None:
        """Allocates every slot, and binds every call."""
        self._allocate(results)
        running = [action for action in self.actions if action.output.phase != "constant"]
        self.queued = all(action.is_pinned_copy or not self.needs_host(action) for action in running)
        for slot in self._slots:
            if slot.source and not slot.uploaded:
                slot.tensor = slot.owner.view(slot.source.tensor, slot.shape, slot.format)
        for action in self.actions:
            calls = self.calls[action.output.phase]
            action.position = len(calls)
            calls.append(self._bind(action))
            if not any(slot.uploaded for slot in action.inputs):
                action.bind = None  # dropping it may free the unpacked weights

    def needs_host(self, action: Action) -> bool:
        return action.transfer is not None or action.output.owner is self.host

    def _add_slot(self, slot: Slot) -> Slot:
        self._slots.append(slot)
        return slot

    def _add_action(self, action: Action) -> Action:
        self.actions.append(action)
        for slot in action.inputs:
            if slot.uploaded:
                slot.readers.append(action)
        return action

    def _view(self, slot: Slot, shape: Shape, format: Format) -> Slot:
        if (slot.shape, slot.format) == (shape, format):
            return slot
        return self._add_slot(Slot(slot.owner, shape, format, slot.element, slot.phase, slot))

    def _read(self, name: str, slot: Slot, owner: Backend, shape: Shape, format: Format) -> Slot:
        same = (slot.shape, slot.format) == (shape, format)
        if slot.owner is owner and (
            same or (_supports_views(owner, slot.format) and _same_bytes(slot.format, format))
        ):
            return self._view(slot, shape, format)
        source = self._on_host(name, slot, slot.phase)
        if owner is self.host:
            return self._view(source, shape, format)
        key = (slot, shape, format)
        if key not in self._uploads:
            source = self._view(source, shape, source.format)
            upload = self._uploads[key] = self._add_slot(Slot(owner, shape, format, slot.element, slot.phase))
            action = Action(f"{name}:upload", owner, [source], upload, None, "upload")
            if slot.phase != "constant" and _can_pin(upload):
                action.is_pinned_copy, source.root.pinned_by = True, owner
            else:
                upload.source, upload.uploaded = source, True
            self._add_action(action)
        return self._uploads[key]

    def _on_host(self, name: str, slot: Slot, phase: Phase) -> Slot:
        def bind(inputs: Sequence[Tensor], output: Tensor) -> Call:
            return partial(slot.owner.download, inputs[0], output)

        if slot.owner is self.host:
            return slot
        if slot not in self._downloads:
            copy = self._downloads[slot] = self.given(slot.shape, slot.element, phase)
            action = self._add_action(Action(f"{name}:download", slot.owner, [slot], copy, bind, "download"))
            if phase != "constant" and _can_pin(slot):
                action.is_pinned_copy, copy.pinned_by = True, slot.owner
        return self._downloads[slot]

    def _allocate(self, results: Sequence[Slot]) -> None:
        """Allocates the slots.

        Those that `compute` writes share buffers; all others must survive every run.
        """
        lifetimes: dict[Slot, list[int]] = {}
        for moment, action in enumerate(self.actions):
            if action.output.phase == "compute" and action.output.source is None:
                lifetimes |= {slot: [moment, moment] for slot in (action.output, *action.other_outputs)}
            for slot in action.inputs:
                if slot.root in lifetimes:
                    lifetimes[slot.root][1] = (
                        moment if action.output.phase == "compute" else len(self.actions)
                    )
        for slot in results:
            if slot.root in lifetimes:
                lifetimes[slot.root][1] = len(self.actions)

        for owner, pinner in dict.fromkeys((slot.owner, slot.pinned_by) for slot in lifetimes):
            alike = (slot for slot in lifetimes if slot.owner is owner and slot.pinned_by is pinner)
            slots = [slot for slot in alike if _supports_views(owner, slot.format)]
            chosen, sizes = share_buffers([(lifetimes[c][0], lifetimes[c][1], c.plain_bytes) for c in slots])
            buffers = [
                pinner.allocate_pinned(size) if pinner else owner.allocate((size,), Format("int8"))
                for size in sizes
            ]
            for slot, index in zip(slots, chosen, strict=True):
                slot.tensor = owner.view(buffers[index], slot.shape, slot.format)
        for slot in self._slots:
            if slot.source is not None or slot.tensor is not None:
                continue
            if slot.pinned_by:
                memory = slot.pinned_by.allocate_pinned(slot.plain_bytes)
                slot.tensor = self.host.view(memory, slot.shape, slot.format)
            else:
                slot.tensor = slot.owner.allocate(slot.shape, slot.format)

    def _bind(self, action: Action) -> Call:
        if action.is_pinned_copy:
            copy = action.clock.bind_copy(action.inputs[0].tensor, action.output.tensor)
            # Host steps do not wait in the device's queue, so if there are any, the copy must block.
            return copy if self.queued else partial(_call_and_wait, copy, action.clock)
        if action.transfer == "upload":
            return partial(self._upload, action.inputs[0].tensor, action.output)
        if action.bind is None or any(slot.tensor is None for slot in action.inputs):
            return _unbound
        return action.bind([slot.tensor for slot in action.inputs], action.output.tensor)

    def _upload(self, values: Tensor, slot: Slot) -> None:
        """Uploads the values. That makes a new tensor, so the slot's readers are bound again."""
        slot.tensor = slot.owner.upload(values, slot.format)
        for reader in slot.readers:
            self.calls[reader.output.phase][reader.position] = self._bind(reader)


def _unbound() -> None:
    raise RuntimeError("load the inputs first")


def _call_and_wait(call: Call, backend: Backend) -> None:
    call()
    backend.wait()


def _can_pin(slot: Slot) -> bool:
    """Whether a device tensor can be copied through pinned memory, which needs the host's byte layout."""
    has_copies = type(slot.owner).bind_copy is not Backend.bind_copy
    return has_copies and _same_bytes(Format(slot.element), slot.format) and slot.format.layout == "plain"


def _supports_views(owner: Backend, format: Format) -> bool:
    """Whether a tensor of this format can be a view. A backend's private layout has an unknown size."""
    has_views = type(owner).view is not Backend.view
    return has_views and format.layout in ("plain", PACKED) and format.element in ELEMENTS


def _same_bytes(stored: Format, wanted: Format) -> bool:
    """Whether one format can be read as the other. Plain binary values are also ternary and int8 ones."""
    if stored == wanted:
        return True
    plain = stored.layout == wanted.layout == "plain" and wanted.element in ELEMENTS
    return plain and ELEMENTS[stored.element].dtype == ELEMENTS[wanted.element].dtype
