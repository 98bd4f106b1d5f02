"""A network as kernel calls over named tensors, each with a type and a layout in memory.

`Builder` collects the calls, and adds those that give a reader a tensor in the form that it needs.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from tierbench.graph import UNIT_QPARAMS, Graph, Layer, QParams, Value, original_names
from tierbench.graph.operators import Kind
from tierbench_kernels.backend import Capabilities
from tierbench_kernels.precision import FLOATS, Array
from tierbench_kernels.problem import (
    ConversionProblem,
    Epilogue,
    PoolProblem,
    Problem,
    Shape,
    TransposeProblem,
)

AxisOrder = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """The order of a tensor's values in memory, which holds `values.reshape(shape).transpose(order)`.

    Reshaping a tensor does not change its layout. Axes of size 1 are dropped, and axes that stay adjacent are
    merged, so that equal layouts compare equal. The default is the model's own order.
    """

    shape: Shape = ()
    order: AxisOrder = ()

    @classmethod
    def of(cls, shape: Shape, order: AxisOrder) -> "Layout":
        nonunit_axes = [axis for axis, size in enumerate(shape) if size != 1]
        runs: list[list[int]] = []
        for axis in (axis for axis in order if axis in nonunit_axes):
            if runs and nonunit_axes.index(axis) == nonunit_axes.index(runs[-1][-1]) + 1:
                runs[-1].append(axis)
            else:
                runs.append([axis])
        if len(runs) < 2:
            return cls()
        merged = sorted(runs)
        sizes = tuple(math.prod(shape[axis] for axis in run) for run in merged)
        return cls(sizes, tuple(map(merged.index, runs)))

    def axis_order(self, shape: Shape) -> AxisOrder | None:
        """Returns the permutation of `shape` that gives this layout, or None.

        Channels last is tried first.
        """
        for order in (channels_last(len(shape)), tuple(range(len(shape)))):
            if Layout.of(shape, order) == self:
                return order
        runs: list[list[int]] = [[] for _ in self.shape]
        index = 0
        for axis in range(len(shape)):
            if index + 1 < len(runs) and math.prod(shape[a] for a in runs[index]) >= self.shape[index]:
                index += 1
            runs[index].append(axis)
        order = tuple(axis for index in self.order for axis in runs[index])
        return order if Layout.of(shape, order) == self else None

    def of_rows(self, rows: int) -> "Layout | None":
        """Returns the layout within one row of a matrix, or None unless rows are contiguous and in order."""
        if rows == 1 or not self.shape:
            return self
        if self.order[0] or self.shape[0] % rows:
            return None
        return Layout.of((self.shape[0] // rows, *self.shape[1:]), self.order)

    def arranged(self, values: Array, trailing: int = 1) -> Array:
        """Reorders values from the model's order into this layout, in blocks of `trailing` numbers."""
        if not self.shape:
            return values
        return values.reshape(*self.shape, trailing).transpose(*self.order, len(self.order))


def channels_last(rank: int) -> AxisOrder:
    return (0, *range(2, rank), 1) if rank > 2 else tuple(range(rank))


def permuted(shape: Shape, order: AxisOrder) -> Shape:
    return tuple(shape[axis] for axis in order)


@dataclass(frozen=True)
class Stored:
    """A tensor in memory. Its views share its name, but may differ in layout and quantization parameters."""

    name: str
    element: str
    layout: Layout = field(default_factory=Layout)
    qparams: QParams = UNIT_QPARAMS
    constant: bool = False  # it is a constant of the model, and is uploaded once
    numbers: tuple[float, ...] = ()  # the values of a constant that is the plan's own, and not the model's


def literal(*numbers: float) -> Stored:
    """Returns a constant of the plan's own, which is int32 if the numbers are integers."""
    element = "int32" if all(isinstance(each, int) for each in numbers) else "fp32"
    return Stored("literal", element, constant=True, numbers=numbers)


@dataclass(frozen=True)
class Launch:
    """One kernel call."""

    name: str
    kind: Kind
    step: str | None  # the plan's step that it serves; None if it only prepares an input or an output
    problem: Problem
    inputs: tuple[Stored, ...]  # one for each of the problem's inputs
    output: Stored  # with the scale and zero point that the epilogue quantizes to
    layers: tuple[Layer, ...]  # the layers that it computes; empty for an added layout or type conversion
    fallback: str | None  # why it falls back to `native`; None if it does not
    product: "Launch | None" = None  # if this is an unfused epilogue, the launch of its product
    loading: bool = False  # it prepares an input, and so runs in Session.load, not in Session.compute
    parts: tuple["Launch", ...] = ()  # if this joins several GEMMs, the launch for each range of its columns
    heads: tuple[Stored, ...] = ()  # if attention reads joined GEMMs, its query, key and value as they were


class Crossing(NamedTuple):
    """A tensor that passes to or from ONNX Runtime, always in the model's own layout."""

    value: Value
    stored: Stored


@dataclass(frozen=True)
class Delegated:
    """A step that ONNX Runtime runs, since no kernel takes its layers."""

    lead: Layer  # the layer that names the step
    layers: tuple[Layer, ...]
    reasons: Mapping[str, str]  # why no kernel takes a layer, by its name; fused layers and views have none
    position: int  # how many launches run before it
    inputs: tuple[Crossing, ...]
    outputs: tuple[Crossing, ...]
    unsized: tuple[str, ...]  # outputs of the model that it also writes, in the shapes that each run gives

    @property
    def originals(self) -> tuple[str, ...]:
        return original_names(self.layers)

    @property
    def computed(self) -> list[Layer]:
        """The layers that ONNX Runtime runs, without the views that only later steps read."""
        needed, found = {*(each.value.name for each in self.outputs), *self.unsized}, []
        for layer in reversed(self.layers):
            if layer.kind != "view" or any(value.name in needed for value in layer.outputs):
                needed.update(value.name for value in layer.inputs)
                found.append(layer)
        return found[::-1]


@dataclass(frozen=True)
class Program:
    graph: Graph  # the graph that was lowered, whose tensors the steps name
    launches: tuple[Launch, ...]
    inputs: tuple[Stored, ...]  # the graph's inputs, in the model's own layout
    outputs: Mapping[str, Stored | None]  # the model's outputs by name; None for one that is unsized
    packed: frozenset[str]  # the tensors that are stored at one or two bits a value
    delegated: tuple[Delegated, ...]

    @property
    def delegated_layers(self) -> dict[str, str]:
        """Maps each layer that ONNX Runtime runs to the reason, which is empty if it was only fused."""
        return {each.name: step.reasons.get(each.name, "") for step in self.delegated for each in step.layers}


def packed_tensors(
    launches: Sequence[Launch], outputs: Sequence[Stored], capabilities: Capabilities
) -> frozenset[str]:
    """Returns the names of the tensors that their writer and all their readers can handle bit-packed."""
    on_backend = (launch for launch in launches if launch.fallback is None)
    packed = {launch.output.name for launch in on_backend if capabilities.writes_packed(launch.problem)}
    packed -= {output.name for output in outputs}
    for launch in launches:
        first, *others = launch.inputs
        packed -= {other.name for other in others}
        widens = first.element != launch.problem.inputs[0].element.name
        if launch.fallback or widens or not capabilities.reads_packed(launch.problem):
            packed.discard(first.name)

    # A pool's input and output must both be packed, or both unpacked.
    other_ends: dict[str, list[str]] = defaultdict(list)
    for launch in launches:
        if isinstance(launch.problem, PoolProblem):
            other_ends[launch.inputs[0].name].append(launch.output.name)
            other_ends[launch.output.name].append(launch.inputs[0].name)
    unpacked = list(other_ends.keys() - packed)
    while unpacked:
        reached = packed.intersection(other_ends[unpacked.pop()])
        packed -= reached
        unpacked += reached
    return frozenset(packed)


def conversion(shape: Shape, source: str, epilogue: Epilogue) -> ConversionProblem:
    precision = "fp32" if source == "int32" else source
    return ConversionProblem(
        precision=precision, shape=shape or (1,), source=source, target=epilogue.output, epilogue=epilogue
    )


def dequantizing(epilogue: Epilogue, qparams: QParams) -> Epilogue:
    """Returns the epilogue with the scale and bias that are needed to dequantize its input first."""
    return replace(
        epilogue, scale=epilogue.scale or qparams.scale != 1, bias=epilogue.bias or qparams.zero_point != 0
    )


@cache
def _native_capabilities() -> Capabilities:
    from tierbench_kernels.backends.native.backend import NativeBackend

    return NativeBackend.capabilities


class Builder:
    def __init__(self, capabilities: Capabilities, retyped: bool = False) -> None:
        self.capabilities = capabilities
        self.retyped = retyped  # if so, integer tensors have no scales of their own
        self.launches: list[Launch] = []
        self.delegated: list[Delegated] = []
        self.stored: dict[str, Stored] = {}  # by the name of the graph's value
        self.index_inputs: set[str] = set()  # the graph's inputs that are indices or masks
        self.only_cast: set[str] = set()  # integer tensors that may be held as floats, since they become them
        self.step: str | None = None  # the step that new launches belong to
        self.loading = False  # whether new launches prepare an input
        self._copies: dict[tuple[object, ...], str] = {}  # the name of each conversion's output

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Takes back all that was added, if an error is raised."""
        launches, delegated = len(self.launches), len(self.delegated)
        stored, copies = len(self.stored), len(self._copies)
        try:
            yield
        except Exception:
            del self.launches[launches:], self.delegated[delegated:]
            while len(self.stored) > stored:
                self.stored.popitem()
            while len(self._copies) > copies:
                self._copies.popitem()
            raise

    def launch(
        self,
        name: str,
        kind: Kind,
        problem: Problem,
        inputs: list[Stored],
        layout: Layout,
        qparams: QParams = UNIT_QPARAMS,
        layers: tuple[Layer, ...] = (),
        product: Launch | None = None,
    ) -> Stored:
        """Adds a kernel call and returns its output. Raises NotImplementedError if even `native` lacks it."""
        fallback = self.capabilities.lacks(problem)
        if fallback and (reason := _native_capabilities().lacks(problem)):
            raise NotImplementedError(reason)
        output = Stored(f"{name}#{len(self.launches)}", problem.output.element.name, layout, qparams)
        self.launches.append(
            Launch(
                name, kind, self.step, problem, tuple(inputs), output, layers, fallback, product, self.loading
            )
        )
        return output

    def find(self, value: Value) -> Stored:
        """Returns the tensor that holds the value, without converting it."""
        if value.name not in self.stored:
            raise NotImplementedError(f"its input {value.name!r} is a constant, which its kernel cannot take")
        stored = self.stored[value.name]
        if stored.element in FLOATS or value.element == "index":
            return stored
        if value.qparams is None:
            raise NotImplementedError(
                f"{value.name!r} has more than one scale or zero point, or an unusable one"
            )
        return replace(stored, qparams=value.qparams)

    def order(self, value: Value) -> AxisOrder:
        """Returns the axis order in which a value is stored, or the model's order if none describes it."""
        return self.find(value).layout.axis_order(value.shape) or tuple(range(len(value.shape)))

    def read(self, value: Value, layout: Layout | None = None, floats: str | None = None) -> Stored:
        """Returns the value in `layout` and the float type `floats`. Readers share each converted copy.

        Indices and masks are int32 or fp32, as their writer left them, unless `floats` is given.
        """
        stored = self.find(value)
        if value.element == "index" and stored.element == "int32" and floats:
            stored = self._index_as_floats(value, stored)
        if layout is not None and layout != stored.layout:
            stored = self._change_layout(value, stored, layout)
        if floats and stored.element != floats:
            epilogue = dequantizing(Epilogue(output=floats), stored.qparams)  # type: ignore[arg-type]
            problem = conversion((value.size,), stored.element, epilogue)
            verb = "convert" if stored.element in FLOATS else "dequantize"
            stored = self.copy(f"{value.name}:{verb}", problem, [stored], stored.layout)
        return stored

    def _index_as_floats(self, value: Value, stored: Stored) -> Stored:
        step, loading = self.step, self.loading
        if stored.name in self.index_inputs:
            self.step, self.loading = None, True
        try:
            problem = conversion((value.size,), "int32", Epilogue())
            return self.copy(f"{value.name}:convert", problem, [stored], stored.layout)
        finally:
            self.step, self.loading = step, loading

    def _change_layout(self, value: Value, stored: Stored, layout: Layout) -> Stored:
        if stored.element == "int32":
            raise NotImplementedError(f"no kernel changes the layout of indices, such as {value.name!r}")
        current = stored.layout
        for shape in (value.shape, layout.shape, current.shape):
            before, after = current.axis_order(shape), layout.axis_order(shape)
            if shape and before is not None and after is not None:
                moved = Layout.of(permuted(shape, before), tuple(map(before.index, after)))
                problem = TransposeProblem(precision=stored.element, shape=moved.shape, order=moved.order)
                return replace(
                    self.copy(f"{value.name}:layout", problem, [stored], layout), qparams=stored.qparams
                )
        return self._change_layout(value, self._change_layout(value, stored, Layout()), layout)

    def copy(self, name: str, problem: Problem, sources: list[Stored], layout: Layout) -> Stored:
        """Returns a converted tensor. Only its first reader adds the launch."""
        key = (problem, *((each.name, each.qparams, each.numbers) for each in sources))
        if key not in self._copies:
            self._copies[key] = self.launch(name, "conversion", problem, sources, layout).name
        return Stored(self._copies[key], problem.output.element.name, layout)
