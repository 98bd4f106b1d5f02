"""Keeps track of how each tensor is stored, and adds the launches that give a reader the form it needs."""

from dataclasses import replace
from functools import cache
from typing import Any

from tierbench.graph import UNIT_GRID, Effect, Grid, Layer, Value
from tierbench.graph.operators import Kind
from tierbench.plan.fusion import compose
from tierbench.plan.launches import Launch, Stored
from tierbench.plan.layouts import Layout, Request, permuted
from tierbench_kernels.backend import Capabilities
from tierbench_kernels.precision import QUANTIZED
from tierbench_kernels.problem import ConversionProblem, Epilogue, Problem, Shape, TransposeProblem


def stored_element(value: Value) -> str:
    """Activations of 2 to 4 bits take a byte each."""
    if value.element not in ("fp32", *QUANTIZED) or value.bits > 32:
        names = {"index": "indices or masks", "fp32": "doubles"}
        held = names.get(value.element, value.element)
        raise NotImplementedError(f"no kernel stores {value.name!r}, which holds {held}")
    unsigned = value.integer and value.grid != UNIT_GRID  # and so held less 128, however few its values
    return "int8" if value.element == "int4" or unsigned else value.element


def conversion(shape: Shape, source: str, epilogue: Epilogue) -> ConversionProblem:
    precision = "fp32" if source == "int32" else source
    return ConversionProblem(
        precision=precision, shape=shape or (1,), source=source, target=epilogue.output, epilogue=epilogue
    )


def dequantizing(epilogue: Epilogue, grid: Grid) -> Epilogue:
    """The epilogue, for codes on this grid rather than for the numbers that they stand for."""
    return replace(epilogue, scale=epilogue.scale or grid[0] != 1, bias=epilogue.bias or grid[1] != 0)


def storing(epilogue: Epilogue, element: str, grid: Grid) -> Epilogue:
    """The epilogue, with its results rounded to a grid."""
    options: dict[str, Any] = {"output": element}
    stored = compose(epilogue, Effect(dequantizing(Epilogue(**options), grid), grid=grid))
    if stored is None:
        raise NotImplementedError(f"no kernel stores its result as {element}")
    return stored


@cache
def _native() -> Capabilities:
    from tierbench_kernels.backends.native.backend import NativeBackend

    return NativeBackend.capabilities


class Builder:
    def __init__(self, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        self.launches: list[Launch] = []
        self.stored: dict[str, Stored] = {}  # by the name of the graph's value
        self.step: str | None = None
        self.loading = False
        self._forms: dict[tuple[object, ...], str] = {}

    def launch(
        self,
        name: str,
        kind: Kind,
        problem: Problem,
        inputs: list[Stored],
        layout: Layout,
        grid: Grid = UNIT_GRID,
        layers: tuple[Layer, ...] = (),
        product: Launch | None = None,
    ) -> Stored:
        fallback = self.capabilities.lacks(problem)
        if fallback and (reason := _native().lacks(problem)):
            raise NotImplementedError(reason)
        output = Stored(f"{name}#{len(self.launches)}", problem.output.element.name, layout, grid)
        self.launches.append(
            Launch(
                name, kind, self.step, problem, tuple(inputs), output, layers, fallback, product, self.loading
            )
        )
        return output

    def find(self, value: Value) -> Stored:
        """The value as it is stored now."""
        if value.name not in self.stored:
            raise NotImplementedError(f"no kernel takes {value.name!r} as a constant")
        stored = self.stored[value.name]
        if stored.element == "fp32":
            return stored
        if value.grid is None:
            raise NotImplementedError(f"{value.name!r} has more than one scale or zero point")
        return replace(stored, grid=value.grid)

    def order(self, value: Value) -> Request:
        """The order of its axes in which a value can be read with the least work."""
        return self.find(value).layout.make_request(value.shape) or tuple(range(len(value.shape)))

    def read(self, value: Value, layout: Layout | None = None, floats: bool = False) -> Stored:
        """The value in this layout, and dequantized if `floats`. A form is made once for all readers."""
        stored = self.find(value)
        if layout is not None and layout != stored.layout:
            stored = self._laid_out(value, stored, layout)
        if floats and stored.element != "fp32":
            problem = conversion((value.size,), stored.element, dequantizing(Epilogue(), stored.grid))
            stored = self._form(f"{value.name}:dequantize", problem, stored, stored.layout)
        return stored

    def _laid_out(self, value: Value, stored: Stored, layout: Layout) -> Stored:
        have = stored.layout
        for shape in (value.shape, layout.shape, have.shape):
            before, after = have.make_request(shape), layout.make_request(shape)
            if shape and before is not None and after is not None:
                least = Layout.of(permuted(shape, before), tuple(map(before.index, after)))
                problem = TransposeProblem(precision=stored.element, shape=least.shape, order=least.order)
                return replace(self._form(f"{value.name}:layout", problem, stored, layout), grid=stored.grid)
        return self._laid_out(value, self._laid_out(value, stored, Layout()), layout)

    def _form(self, name: str, problem: Problem, source: Stored, layout: Layout) -> Stored:
        key = (source.name, source.grid, problem)
        if key not in self._forms:
            self._forms[key] = self.launch(name, "conversion", problem, [source], layout).name
        return Stored(self._forms[key], problem.output.element.name, layout)
