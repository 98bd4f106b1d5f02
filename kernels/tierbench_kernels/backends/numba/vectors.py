"""SIMD vectors for Numba, which has none: a type that lives in a register, and helpers that emit LLVM IR.

Kernels address memory by plain integers, so that no loop counts references or wraps a negative index.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

Builder: TypeAlias = Any  # llvmlite's IRBuilder
Value: TypeAlias = Any  # an llvmlite IR value

BYTE, HALF, WORD, LONG = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOAT = ir.FloatType()
ADDRESS = INTEGER = types.int64


class Words(types.Type):  # type: ignore[misc]
    """A vector of 32-bit lanes."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"tierbench.Words({lanes})")


@extending.register_model(Words)
class _WordsModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, words: Words) -> None:
        super().__init__(manager, words, ir.VectorType(WORD, words.lanes))


def inlined(result: Any, *parameters: Any) -> Callable[[Callable[..., Value]], Any]:
    """Turns `emit(builder, *arguments)` into a function that compiled code can call."""

    def define(emit: Callable[..., Value]) -> Any:
        def generate(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> Value:
            value = emit(builder, *cgutils.unpack_tuple(builder, arguments[0], len(parameters)))
            return context.get_dummy_value() if value is None else value

        def typed(context: Any, *arguments: Any) -> Any:
            return result(types.StarArgTuple.from_types(parameters)), generate

        return extending.intrinsic(typed)

    return define


def pointer(builder: Builder, to: Any, address: Value, *offsets: Value | int) -> Value:
    """Returns a typed pointer to `address` plus byte offsets.

    The offsets are added after the cast to a pointer, where LLVM can fold them into an operand.
    """
    place = builder.inttoptr(address, BYTE.as_pointer())
    for offset in offsets:
        place = builder.gep(place, [LONG(offset) if isinstance(offset, int) else offset])
    return builder.bitcast(place, to.as_pointer())


def load(builder: Builder, kind: Any, address: Value, *offsets: Value | int) -> Value:
    return builder.load(pointer(builder, kind, address, *offsets), align=1)


def call(builder: Builder, name: str, result: Any, *arguments: Value) -> Value:
    """Emits a call to an LLVM intrinsic."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def viewed(builder: Builder, vector: Value, element: Any) -> Value:
    """Bitcasts a vector to another element type."""
    old, new = (32 if kind == FLOAT else kind.width for kind in (vector.type.element, element))
    return builder.bitcast(vector, ir.VectorType(element, vector.type.count * old // new))


def filled(vector: Value, number: int) -> Value:
    """Returns a constant of the vector's type, with `number` in every lane."""
    return vector.type([number] * vector.type.count)


def shuffled(builder: Builder, first: Value, second: Value, order: Sequence[int]) -> Value:
    return builder.shuffle_vector(first, second, ir.VectorType(WORD, len(order))(list(order)))


def splat(builder: Builder, scalar: Value, lanes: int) -> Value:
    single = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, WORD(0))
    return shuffled(builder, single, single, [0] * lanes)


def first_lanes(builder: Builder, count: Value, lanes: int, element: Any) -> Value:
    """Returns a mask of the first `count` lanes. `count` may exceed `lanes`."""
    clamped = builder.select(builder.icmp_signed("<", count, LONG(lanes)), count, LONG(lanes))
    limit = splat(builder, builder.trunc(clamped, element), lanes)
    return builder.icmp_signed("<", limit.type(list(range(lanes))), limit)


@inlined(INTEGER, ADDRESS, INTEGER)
def read_int32(builder: Builder, table: Value, index: Value) -> Value:
    return builder.sext(load(builder, WORD, table, builder.mul(index, LONG(4))), LONG)


@inlined(types.void, ADDRESS, INTEGER)
def write_int64(builder: Builder, address: Value, value: Value) -> None:
    builder.store(value, pointer(builder, LONG, address))


@inlined(types.void, ADDRESS, ADDRESS, INTEGER)
def copy_bytes(builder: Builder, target: Value, source: Value, count: Value) -> None:
    cgutils.raw_memcpy(builder, pointer(builder, BYTE, target), pointer(builder, BYTE, source), count, 1)


@inlined(INTEGER, ADDRESS)
def fetch_and_increment(builder: Builder, counter: Value) -> Value:
    """Atomically adds one to a counter that threads share, and returns its previous value."""
    return builder.atomic_rmw("add", pointer(builder, LONG, counter), LONG(1), "monotonic")


@extending.intrinsic  # type: ignore[untyped-decorator]
def address(context: Any, array: Any) -> Any:
    def generate(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> Value:
        return builder.ptrtoint(context.make_array(array)(context, builder, arguments[0]).data, LONG)

    return ADDRESS(array), generate
