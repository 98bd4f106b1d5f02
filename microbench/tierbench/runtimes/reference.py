"""Computes a network's expected outputs, and checks a session's or a kit's outputs against them.

The reference is ONNX Runtime with every optimisation off, so that each operator does just what ONNX says: a
QDQ or QONNX graph stays in floating point, and integer products get weights with which they cannot saturate.

A value that lies within rounding error of a quantizer's boundary may rightly fall on either side, and in a
deep network one such flip spreads to many. No fixed tolerance suits that. So the reference is run again with
those values nudged up and down, and a session's error may be a few times the resulting change in the output.

A network whose tensors are stored in 16 bits is treated alike. Its reference computes in fp32, and is run
again with each stored tensor rounded, to see how far that moves the outputs of this network on these inputs.

A TFLite file's reference is LiteRT, so a fault in its translation to ONNX shows as a wrong result. The
translation gives the tolerance, to which is added how far LiteRT's own two sets of kernels disagree.

An output is checked only for its rank and for finite values if it depends on random numbers, or if a loop
magnifies its rounding errors without limit.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import TensorProto

from tierbench.graph.operators import KINDS
from tierbench.graph.precisions import is_weight_only
from tierbench.models.onnx.editing import Editor, LazyModel, errors_as_unsupported, plain_session
from tierbench.models.onnx.nodes import dependents, nested_nodes
from tierbench.models.onnx.operators import is_random
from tierbench.models.spec import ModelSpec, TfliteModel
from tierbench.runtimes.half_floats import DITHERS, add_rounding, roundoff, widen_floats
from tierbench.runtimes.onnx_models import make_weights_unsigned, saturates, standard_model, unconverted_spec
from tierbench.runtimes.rounding import add_nudge, keep_activations, round_activations, widen_dynamic_ranges
from tierbench_kernels.precision import HALF_FLOATS, Array

FP32_ERROR = 3e-4  # relative to an output's largest value; it admits Winograd and folded norms, not bf16
HALF_ERROR = 2e-2  # the same, for a model that computes in 16 bits
TIE_MARGIN = 3.0  # the tolerance, as a multiple of the furthest that a nudge moves the output
_NUDGES = (1, -1, 0.5, -0.5, 0.25, -0.25)
# A loop's iterations can magnify a rounding error without limit. Perturbing the inputs shows how far.
_PERTURBED_RUNS, _PERTURBATION = 4, 1e-5
# Tolerances relative to an output's largest value. fp32 needs none beyond the reference's own.
_TOLERANCES = {"fp32": 0.0, "tf32": HALF_ERROR, "fp16": HALF_ERROR, "bf16": 0.08, "int8": 0.3}
# A wide tolerance could pass an output that only has the right range, so the RMS error is limited too.
# Relative to the reference's standard deviation, it is at least 1 for a constant, and 1.4 for noise.
_MOST_RELATIVE_RMS_ERROR = 0.6


@dataclass(frozen=True)
class Expected:
    """One reference output, with its tolerance."""

    name: str
    values: Array
    allowed: Array  # the largest error that a right answer may have: one number, or one for each input
    rounded_error: float = 0.0  # extra tolerance for a session that rounds float activations to int8
    random: bool = False  # it depends on random numbers, or comes from a chaotic loop

    @property
    def loose(self) -> bool:
        """Whether rounding ties widen the tolerance so far that almost any answer would pass."""
        return not self.random and bool(self.allowed.min() > 2 * _max_abs(self.values))


class Reference:
    def __init__(self, spec: ModelSpec, seed: int = 0, half_floats: str | None = None) -> None:
        """`half_floats` is the 16-bit type in which our executor stores tensors, if it is to be checked."""
        self._spec, self._seed, self._half_floats = unconverted_spec(spec), seed, half_floats
        self._graph = spec.graph() if half_floats else None
        written, outlined = standard_model(self._spec, seed), spec.format.outline()
        is_half = _is_half(written.proto) and not half_floats
        model = self._as_reference(written)
        editor = model.editor()
        self._inputs = {value.name: value.type.tensor_type.elem_type for value in editor.graph.input}
        self._random, self._scales = _random_tensors(editor), _output_scales(editor)
        self._error = HALF_ERROR if is_half else FP32_ERROR
        self._nudge = None if is_half else add_nudge(model.proto, outlined.trace)
        self._weight_only = list(filter(is_weight_only, outlined.graph().layers))
        # Use the file's own nodes, since a retyped copy has its loops unrolled.
        nodes = nested_nodes(outlined.source.model.graph.node)
        self._has_loops = any(node.op_type in ("Loop", "Scan") for node in nodes)
        with errors_as_unsupported("the reference"):
            self._session = plain_session(model)

    def outputs(self, inputs: Sequence[Array]) -> list[Array]:
        return self._run(inputs, 0)

    def expected(self, inputs: Sequence[Array]) -> tuple[Expected, ...]:
        """Returns the outputs, each with its allowed error.

        For a quantized network this takes several runs.
        """
        runs = [self._run(inputs, nudge) for nudge in (0, *(_NUDGES if self._nudge else ()))]
        perturbed = [
            self._run(_perturbed(inputs, seed), 0) for seed in range(_PERTURBED_RUNS * self._has_loops)
        ]
        rounded_errors, expected = self._rounded_errors(inputs, runs[0]), []
        storage_errors = self._storage_errors(inputs, runs[0])
        for index, (name, scale) in enumerate(self._scales.items()):
            values, *moved = (run[index] for run in (*runs, *perturbed))
            random = name in self._random or any(_is_chaotic(run[index], values) for run in perturbed)
            allowed = np.asarray(self._allowed_error(values, moved, scale) + storage_errors[index])
            expected.append(Expected(name, values, allowed, rounded_errors[index], random))
        return tuple(expected)

    def dynamic_errors(self, inputs: Sequence[Array]) -> list[float]:
        """Returns each output's tolerance for dynamic quantizers that choose their scales in another way."""
        model = self._model()
        if not widen_dynamic_ranges(model.proto):
            return [0.0] * len(self._scales)
        with errors_as_unsupported("the reference"):
            moved = plain_session(model).run(None, self._feed(inputs))
        return list(map(_tolerance_for, moved, self.outputs(inputs)))

    def _model(self) -> LazyModel:
        return self._as_reference(standard_model(self._spec, self._seed))

    def _as_reference(self, model: LazyModel) -> LazyModel:
        # ONNX Runtime has almost no bf16 operators for a CPU.
        model = widen_floats(model, HALF_FLOATS if self._half_floats else ("bf16",))
        keep_activations(model.proto)
        if saturates():
            make_weights_unsigned(model)
        return model

    def _rounded_errors(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> list[float]:
        """Returns each output's tolerance for rounding the activations of weight-only products to int8."""
        if not self._weight_only:
            return [0.0] * len(outputs)
        model = self._model()
        round_activations(model.proto, self._weight_only)
        with errors_as_unsupported("the reference"):
            rounded = plain_session(model).run(None, self._feed(inputs))
        return list(map(_tolerance_for, rounded, outputs))

    def _storage_errors(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> list[float]:
        """Returns each output's tolerance for storing the weights, the activations and itself in 16 bits."""
        if not (self._half_floats and self._graph):
            return [0.0] * len(outputs)
        model, feed = self._model(), self._feed(inputs)
        dither = add_rounding(model, self._graph, self._half_floats)
        with errors_as_unsupported("the reference"):
            session = plain_session(model)
            runs = [session.run(None, feed | {dither: np.array(each, np.float32)}) for each in DITHERS]
        own_errors = [
            roundoff(self._half_floats) * _max_abs(each) * (each.dtype.kind == "f") for each in outputs
        ]
        return [
            own_error + max(_tolerance_for(each, values) for each in rounded)
            for own_error, values, *rounded in zip(own_errors, outputs, *runs, strict=True)
        ]

    def _feed(self, inputs: Sequence[Array]) -> dict[str, Array]:
        return {
            name: values.astype(np.float32, copy=False) if dtype == TensorProto.FLOAT else values
            for (name, dtype), values in zip(self._inputs.items(), inputs, strict=True)
        }

    def _allowed_error(self, values: Array, nudged: Sequence[Array], scale: float) -> Array:
        rounding = 0 if values.dtype.kind in "biu" else self._error * _max_abs(values)
        moves = [_errors(other, values) for other in nudged if other.shape == values.shape]
        moved = np.max(moves, axis=0) if moves else np.zeros(())
        ties = TIE_MARGIN * moved.max(initial=0)
        if scale or moved.ndim < 2:
            return np.array(rounding + max(scale, ties))
        # No quantizer hides a tie's effect, so an input that no nudge moved gets no extra tolerance.
        by_input = moved.max(axis=tuple(range(1, moved.ndim)), keepdims=True, initial=0)
        return np.where(by_input > rounding, rounding + ties, rounding)

    def _run(self, inputs: Sequence[Array], nudge: float) -> list[Array]:
        feed = self._feed(inputs)
        if self._nudge:
            feed[self._nudge] = np.array(nudge, np.float32)
        with errors_as_unsupported("the reference"):
            return list(self._session.run(None, feed))


class TfliteReference:
    def __init__(self, spec: ModelSpec) -> None:
        from tierbench.runtimes.litert import LiteRtSession

        self._spec, self._open = spec, LiteRtSession
        self._session = LiteRtSession(spec)

    def outputs(self, inputs: Sequence[Array]) -> list[Array]:
        with errors_as_unsupported("the reference"):
            return self._session.run(inputs)

    def expected(self, inputs: Sequence[Array]) -> tuple[Expected, ...]:
        outputs = others = self.outputs(inputs)
        with suppress(NotImplementedError), errors_as_unsupported("the reference"):  # some need XNNPACK
            others = self._open(self._spec, xnnpack=False).run(inputs)
        try:
            translated = Reference(self._spec)
            errors = zip(translated.expected(inputs), translated.dynamic_errors(inputs), strict=True)
            expected = [replace(each, allowed=each.allowed + error) for each, error in errors]
        except NotImplementedError:  # only LiteRT runs one of its operators
            names = [value.name for value in self._spec.format.outline().source.model.graph.output]
            expected = [
                Expected(name, values, np.array(FP32_ERROR * _max_abs(values)))
                for name, values in zip(names, outputs, strict=True)
            ]
        return tuple(
            replace(each, values=values, allowed=each.allowed + _tolerance_for(other, values))
            for each, values, other in zip(expected, outputs, others, strict=True)
        )


def open_reference(
    spec: ModelSpec, seed: int = 0, half_floats: str | None = None
) -> Reference | TfliteReference:
    """Returns a model's reference. That of a TFLite file is LiteRT, wherever LiteRT can run it as asked."""
    if isinstance(spec.format, TfliteModel) and not (spec.retyped or half_floats):
        with suppress(NotImplementedError):
            return TfliteReference(spec)
    return Reference(spec, seed, half_floats)


def mismatch(
    outputs: Sequence[Array], expected: Sequence[Expected], rounded: bool = False, floats: str | None = None
) -> str | None:
    """Returns why the outputs are wrong, or None if they are right.

    `rounded` and `floats` are the session's `SessionFacts.rounds_activations` and `SessionFacts.floats`.
    """
    if len(outputs) != len(expected):
        return f"there are {len(outputs)} outputs, not {len(expected)}"
    for values, wanted in zip(outputs, expected, strict=True):
        is_comparable_float = (
            values.shape == wanted.values.shape and wanted.values.dtype.kind == "f" and not wanted.random
        )
        if is_comparable_float and floats and floats != "fp32":
            if fault := _mismatch_in_precision([values], [wanted], floats):
                return fault
            continue
        if wanted.random and values.ndim == wanted.values.ndim:
            if np.isfinite(wanted.values).all() and not np.isfinite(values).all():
                return f"output {wanted.name!r} is not finite"
            continue
        if values.shape != wanted.values.shape:
            return f"output {wanted.name!r} has shape {values.shape}, not {wanted.values.shape}"
        errors, allowed = np.broadcast_arrays(
            _errors(values, wanted.values), wanted.allowed + rounded * wanted.rounded_error
        )
        if (errors > allowed).any():
            worst = np.argmax(errors - allowed)
            return (
                f"output {wanted.name!r} is off by {errors.flat[worst]:.3g} where "
                f"{allowed.flat[worst]:.3g} is allowed, on values of up to {_max_abs(wanted.values):.3g}"
            )
    return None


def _perturbed(inputs: Sequence[Array], seed: int) -> list[Array]:
    generator = np.random.default_rng(seed)
    return [
        np.asarray(x * generator.normal(1, _PERTURBATION, x.shape), x.dtype) if x.dtype.kind == "f" else x
        for x in inputs
    ]


def _is_chaotic(perturbed: Array, values: Array) -> bool:
    """Whether a tolerance that covers this perturbation would let an output of zeros pass."""
    return _tolerance_for(perturbed, values) > _max_abs(values)


def _tolerance_for(moved: Array, values: Array) -> float:
    return TIE_MARGIN * _max_abs(_errors(moved, values)) if moved.shape == values.shape else 0.0


def _max_abs(values: Array) -> float:
    """Returns the largest magnitude among the finite values."""
    sizes = np.abs(values.astype(np.float64))
    return float(sizes[np.isfinite(sizes)].max(initial=0))


def _errors(values: Array, wanted: Array) -> Array:
    """Returns the absolute errors. An error is infinite where just one of the two values is not finite."""
    first, second = values.astype(np.float64), wanted.astype(np.float64)
    with np.errstate(invalid="ignore"):
        errors = np.nan_to_num(np.abs(first - second), nan=np.inf, posinf=np.inf)
    return np.where((first == second) | (np.isnan(first) & np.isnan(second)), 0, errors)


def _random_tensors(editor: Editor) -> set[str]:
    """Returns the tensors that may differ between two runs on the same inputs."""

    def draws_random_numbers(node: onnx.NodeProto) -> bool:
        training = editor.stored(node.input[-1]) if "Dropout" in node.op_type and node.input else None
        return is_random(node) and (training is None or bool(training.any()))

    return dependents(editor.graph, (), lambda node: any(map(draws_random_numbers, nested_nodes([node]))))


def _is_half(model: onnx.ModelProto) -> bool:
    types = {tensor.data_type for tensor in model.graph.initializer}
    types |= {value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output)}
    return not types.isdisjoint((TensorProto.FLOAT16, TensorProto.BFLOAT16))


def _output_scales(editor: Editor) -> dict[str, float]:
    """Returns the int8 scale of each output, or 0 if it is not quantized."""
    producers = {name: node for node in editor.graph.node for name in node.output}
    scales = {}
    for value in editor.graph.output:
        node = producers.get(value.name)
        while node and (KINDS.get(node.op_type) == "view" or node.op_type == "Transpose"):
            node = producers.get(node.input[0])
        scale = editor.stored(node.input[1]) if node and node.op_type == "DequantizeLinear" else None
        is_code = value.type.tensor_type.elem_type in (TensorProto.INT8, TensorProto.UINT8)
        scales[value.name] = float(is_code if scale is None else scale.max())
    return scales


def kit_mismatch(outputs: Sequence[Array], expected: Sequence[Expected], precision: str) -> str | None:
    """Like `mismatch`, for a kit's outputs, which a vendor's SDK computed in `precision`."""
    fault = _mismatch_in_precision(outputs, expected, precision)
    if fault is None:
        return None
    passed = next(
        (name for name in ("fp16", "bf16") if not _mismatch_in_precision(outputs, expected, name)), None
    )
    return fault + (f"; it would pass as {passed}, so ask what the SDK really used" if passed else "")


def _mismatch_in_precision(
    outputs: Sequence[Array], expected: Sequence[Expected], precision: str
) -> str | None:
    for values, wanted in zip(outputs, expected, strict=True):
        finite = np.isfinite(wanted.values)
        right, given = wanted.values[finite].astype(np.float64), values[finite].astype(np.float64)
        largest = np.abs(right).max(initial=0)
        varies = right.size > 1 and right.std() > FP32_ERROR * largest
        if varies and given.min() == given.max():
            return f"output {wanted.name!r} is constant"
        allowed = np.maximum(wanted.allowed, _TOLERANCES[precision] * largest)
        if fault := mismatch([values], [replace(wanted, allowed=allowed)]):
            return f"in {precision}, {fault}"
        is_widened = (allowed > wanted.allowed).any()
        if (
            varies
            and is_widened
            and np.sqrt(np.mean((given - right) ** 2)) > _MOST_RELATIVE_RMS_ERROR * right.std()
        ):
            return f"output {wanted.name!r} does not follow the reference"
    return None
