"""Tensors as buffers on a card, and steps as launches over them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tierbench_kernels.backend import PACKED, Backend, Call, Format, Options, Step
from tierbench_kernels.backends.cuda.gpu import Buffer, Gpu, Launch
from tierbench_kernels.backends.host import host_step
from tierbench_kernels.backends.packing import WORD, pack, stored_bytes, unpack, with_packing
from tierbench_kernels.precision import ELEMENTS, Array
from tierbench_kernels.problem import THRESHOLD_LEVELS, Operand, Problem, Shape

Launcher = Callable[[Sequence[Buffer], Buffer], Sequence[Launch]]  # takes a step's inputs and output


@dataclass(frozen=True)
class _PackedBuffer(Buffer):
    levels: int  # its bit planes: 1 for binary, 2 for ternary


class DeviceBackend(Backend):
    """A backend whose tensors are buffers on one card."""

    def __init__(self, options: Options, gpu: Gpu) -> None:
        super().__init__(options)
        self.gpu = gpu
        self.device = f"cuda:{gpu.card.index}"
        self.accelerator = gpu.card.accelerator

    def upload(self, values: Array, format: Format) -> Buffer:
        tensor = self.allocate(values.shape, format)
        stored = pack(values, format) if format.layout == PACKED else values
        self.gpu.write(tensor, np.ascontiguousarray(stored))
        return tensor

    def allocate(self, shape: Shape, format: Format, host: Array | None = None) -> Buffer:
        return self.view(self.gpu.allocate(_tensor_bytes(shape, format)), shape, format)

    def view(self, tensor: Buffer, shape: Shape, format: Format) -> Buffer:
        nbytes = _tensor_bytes(shape, format)
        if nbytes > tensor.nbytes:
            raise ValueError(f"{format.element} of shape {shape} does not fit in {tensor.nbytes} bytes")
        if format.layout == PACKED:
            return _PackedBuffer(tensor.address, nbytes, tensor.owner, THRESHOLD_LEVELS[format.element])
        return Buffer(tensor.address, nbytes, tensor.owner)

    def download(self, tensor: Buffer, out: Array) -> None:
        if not isinstance(tensor, _PackedBuffer):
            return self.gpu.read(tensor, out)
        words = np.empty(tensor.nbytes // WORD.itemsize, WORD)
        self.gpu.read(tensor, words)
        unpack(words.reshape(-1, tensor.levels), out)

    def allocate_pinned(self, nbytes: int) -> Array:
        return self.gpu.allocate_pinned(nbytes)

    def bind_copy(self, source: Buffer | Array, target: Buffer | Array) -> Call:
        if isinstance(source, np.ndarray) and isinstance(target, Buffer):
            return self.gpu.bind_write(target, source)
        if isinstance(source, Buffer) and isinstance(target, np.ndarray):
            return self.gpu.bind_read(source, target)
        raise ValueError("a copy goes between one tensor and one pinned array")

    def record(self, calls: Sequence[Call]) -> Call | None:
        return self.gpu.record(calls)

    def wait(self) -> None:
        self.gpu.wait()

    def time(self, calls: Sequence[Call]) -> float:
        return self.gpu.time(calls)

    def evictor(self) -> Call | None:
        return self.gpu.evictor()

    def versions(self) -> dict[str, str]:
        return self.gpu.versions()


def _tensor_bytes(shape: Shape, format: Format) -> int:
    return stored_bytes(Operand((math.prod(shape),), ELEMENTS[format.element]), format.layout == PACKED)


def device_step(
    gpu: Gpu,
    problem: Problem,
    launcher: Launcher,
    variant: str,
    weight_bytes: int = 0,
    *,
    packed: tuple[bool, bool] = (False, False),
) -> Step:
    """Returns a step that runs the launcher's launches.

    `packed` says whether its first input and its output are in the PACKED layout.
    """
    operands = (*problem.inputs, problem.output)
    packed_flags = (packed[0], *(False for _ in problem.inputs[1:]), packed[1])

    def bind(inputs: Sequence[Buffer], output: Buffer) -> Call:
        for tensor, operand, is_packed in zip((*inputs, output), operands, packed_flags, strict=True):
            if tensor.nbytes < stored_bytes(operand, is_packed):
                raise ValueError(f"{problem} takes {operand.element.name} of shape {operand.shape}")
        start = gpu.bind(launcher(inputs, output))

        # An address inside a struct keeps no memory alive, so the call holds all that it may point to.
        def call(_owners: object = (launcher, tuple(inputs), output)) -> object:
            return start()

        return call

    step = host_step(problem, bind, variant, weight_bytes)  # type: ignore[arg-type]
    return with_packing(step, problem, *packed)
