"""A thin layer over TVM's IR builder, in which the kernels are written.

A kernel is a Python function that emits TensorIR. Its positional arguments are fixed when it is compiled. Its
keyword arguments, each a `Pointer` or a `Size`, stay symbolic, so that one compilation serves every shape.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Annotated, Any, TypeAlias

import tvm
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder

Expr: TypeAlias = Any
Pointer: TypeAlias = Annotated[Expr, "pointer"]
Size: TypeAlias = Annotated[Expr, "int64"]
Kernel: TypeAlias = Callable[..., None]

_UNBOUNDED = 1 << 60


@cache
def symbols(kernel: Kernel) -> list[inspect.Parameter]:
    return [p for p in inspect.signature(kernel).parameters.values() if p.kind is p.KEYWORD_ONLY]


def build(kernel: Kernel, fixed: Sequence[object], target: dict[str, Any]) -> Any:
    """Compiles the kernel to an LLVM module, whose one function is `main`."""
    with IRBuilder() as result, builder.prim_func(s_tir=True):
        builder.func_name("main")
        arguments = {
            p.name: builder.arg(p.name, builder.handle() if p.annotation is Pointer else builder.int64())
            for p in symbols(kernel)
        }
        kernel(*fixed, **arguments)
    # Rewriting storage would drop the annotation that keeps a `local` off the heap.
    with tvm.transform.PassContext(config={"tirx.disable_storage_rewrite": True}):
        return tirx.build(result.get(), tvm.target.Target(target))


class Memory:
    """A flat array. `memory[at]` is one value, and `memory[at, lanes]` is a vector of consecutive values."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer
        self.dtype = str(buffer.ty.dtype)

    def __getitem__(self, key: Expr) -> Expr:
        return self._buffer[_indices(key)]

    def __setitem__(self, key: Expr, value: Expr) -> None:
        builder.buffer_store(self._buffer, value, [_indices(key)])

    def address(self, at: Expr) -> Expr:
        return tirx.address_of(self[at])


def _indices(key: Expr) -> Expr:
    at, lanes = key if isinstance(key, tuple) else (key, 1)
    return index(at) if lanes == 1 else tirx.Ramp(index(at), index(1), lanes)


def index(value: Expr) -> Expr:
    return tirx.const(value, "int64") if isinstance(value, int) else value


def view(pointer: Pointer, dtype: str) -> Memory:
    """Wraps a pointer to the caller's memory, which need only be aligned to one value."""
    data = tirx.reinterpret(tvm.ir.PointerType(tvm.ir.PrimType(dtype), "global"), pointer)
    align = tvm.DataType(dtype).bits // 8
    return Memory(builder.decl_buffer((_UNBOUNDED,), dtype, data=data, align=align, layout=None))


def local(dtype: str, count: int = 1) -> Memory:
    """Allocates values on the stack, or in registers if every index is a constant."""
    on_stack = {"disable_lower_builtin": True}
    return Memory(builder.alloc_buffer((count,), dtype, scope="local", layout=None, annotations=on_stack))


def read_within(source: Memory, at: Expr, lanes: int, size: Size) -> Expr:
    """Reads a vector that may reach past the source's end. Lanes past the end are zero, and are not read."""
    if lanes == 1:
        return source[at]
    vector, last = local(f"{source.dtype}x{lanes}"), local(source.dtype, lanes)
    with branch(at + lanes <= size) as (inside, at_the_end):
        with inside:
            vector[0] = source[at, lanes]
        with at_the_end:
            last[0, lanes] = splat(0, source.dtype, lanes)
            with loop(size - at) as i:
                last[i] = source[at + i]
            vector[0] = last[0, lanes]
    return vector[0]


def loop(count: Expr, parallel: bool = False) -> Any:
    return (builder.parallel if parallel else builder.serial)(index(count))


def let(value: Expr) -> Expr:
    """Binds an index to a variable. It goes through a local, or TVM spends seconds simplifying each use."""
    cell = local("int64")
    cell[0] = value
    return builder.Bind(cell[0])


@contextmanager
def branch(condition: Expr) -> Iterator[tuple[Any, Any]]:
    with builder.If(condition):
        yield builder.Then(), builder.Else()


def splat(value: Expr, dtype: str, lanes: int) -> Expr:
    return tirx.Broadcast(tirx.const(value, dtype) if isinstance(value, int) else value, lanes)


def llvm(dtype: str, name: str, *arguments: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(dtype, f"llvm.{name}", *arguments)


def libc(name: str, *arguments: Expr) -> None:
    builder.evaluate(tirx.call_extern("handle", name, *arguments))


def prefetch_to_l2(address: Expr) -> None:
    for_reading, l2, data = 0, 2, 1
    builder.evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, for_reading, l2, data))
