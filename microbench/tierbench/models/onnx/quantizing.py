"""Changes an ONNX model's precision: from floats to QDQ int8 with ONNX Runtime's quantizer, and back."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tierbench.errors import InputError
from tierbench.graph import PRODUCT_KINDS
from tierbench.graph.operators import KINDS
from tierbench.models.onnx.editing import Editor, LazyModel, errors_as_unsupported, plain_session, quietly
from tierbench.models.onnx.inference import Trace
from tierbench.models.onnx.nodes import attributes_of, dependents, reads
from tierbench.models.onnx.qonnx import is_qonnx
from tierbench.models.onnx.tensors import Node
from tierbench.scratch import scratch_tempdir
from tierbench_kernels.backends.peer import on_arm
from tierbench_kernels.precision import Array

QUANTIZED_PRODUCTS = ("Conv", "Gemm", "MatMul")
# These are quantized only in models with convolutions. Other models may have attention, whose masks and
# residual sums don't survive 8 bits.
_QUANTIZED_IN_CONVNETS = (
    *("Add", "Concat", "Clip", "MaxPool", "AveragePool", "GlobalAveragePool"),
    *("Flatten", "Reshape", "Squeeze", "Unsqueeze", "Transpose"),
)
_TENSORRT_OPTIONS = {
    "ActivationSymmetric": True,
    "QuantizeBias": False,
    "OpTypesToExcludeOutputQuantization": QUANTIZED_PRODUCTS,
}
# These work on integer codes and on floats alike.
_DATA_MOVEMENT_OPS = ("Transpose", "MaxPool", "Concat", "Slice", "Split")
_PACKED_WEIGHT_OPS = (
    "MatMulNBits",
    "MatMulBnb4",
    "MatMulFpQ4",
    "MatMulPacked",
    "MatMulBlockQuantized",
    "QMoE",
)


def quantized_model(
    model: LazyModel,
    batches: Iterable[Sequence[Array]],
    spared: Sequence[str] = (),
    per_channel: bool = True,
    reduce_range: bool = True,
    for_tensorrt: bool = False,
) -> onnx.ModelProto:
    """Returns a QDQ copy, with symmetric int8 weights and 8-bit activations calibrated on `batches`.

    The activations are signed on Arm, as ONNX Runtime advises. On x86 they are unsigned, because it has fast
    kernels only for those. It converts a signed tensor only if one layer reads it, and otherwise uses floats.

    `spared` names nodes to leave in floats. With `reduce_range` the weights stay within 64 of zero, which
    costs one bit, so that no library's products saturate on x86 without VNNI.

    TensorRT takes no zero points and no quantized biases, and fuses best where only the products' inputs are
    quantized. So `for_tensorrt`, activations are symmetric int8, and all else stays in floats.
    """
    from onnxruntime import quantization

    names = [value.name for value in model.proto.graph.input]
    feeds = (dict(zip(names, _checked_finite(batch), strict=True)) for batch in batches)
    is_signed = for_tensorrt or on_arm()
    with scratch_tempdir() as folder, quietly(), errors_as_unsupported("onnxruntime", "quantize"):
        path = folder / "model.onnx"
        model.require_opset_13()
        folded = _fold_constants_and_norms(model.whole(), path)
        has_convolutions = any(node.op_type == "Conv" for node in folded.graph.node)
        others = ["Relu", *(_QUANTIZED_IN_CONVNETS if has_convolutions else ())]
        quantization.quantize_static(
            folded,
            path,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            quantization.QuantFormat.QDQ,
            [*QUANTIZED_PRODUCTS, *(() if for_tensorrt else others)],
            nodes_to_exclude=list(spared),
            per_channel=per_channel,
            reduce_range=reduce_range,
            activation_type=quantization.QuantType.QInt8 if is_signed else quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            extra_options=dict(_TENSORRT_OPTIONS) if for_tensorrt else {},
        )
        return onnx.load(path)


def has_zero_points(model: LazyModel) -> bool:
    """Whether any of its quantizers is asymmetric."""
    editor, nodes = model.editor(), model.proto.graph.node
    names = (name for node in nodes if node.op_type == "DequantizeLinear" for name in node.input[2:] if name)
    return any(zeros is not None and zeros.any() for zeros in map(editor.stored, names))


def _checked_finite(batch: Sequence[Array]) -> Sequence[Array]:
    if not all(np.isfinite(values).all() for values in batch):
        raise InputError("--quantize: the calibration data holds NaN or infinity; remove those inputs")
    return batch


def _fold_constants_and_norms(model: onnx.ModelProto, scratch: Path) -> onnx.ModelProto:
    """Returns the model with its constants folded, and its batch norms folded into the preceding weights."""
    plain_session(model, folded_path=scratch)
    folded = onnx.load(scratch)
    folded.ClearField("opset_import")  # ONNX Runtime has added every domain that it knows
    folded.opset_import.extend(model.opset_import)
    _fold_norms_into_gemms(folded)
    return folded


def _fold_norms_into_gemms(model: onnx.ModelProto) -> None:
    """Folds each batch norm into the Gemm before it, which ONNX Runtime does only for Conv and MatMul."""
    editor = Editor(model)
    gemms = {node.output[0]: node for node in model.graph.node if node.op_type == "Gemm"}
    read = [name for node in model.graph.node for name in reads(node)] + [v.name for v in model.graph.output]

    def visit(norm: onnx.NodeProto) -> str | None:
        gemm = gemms.get(norm.input[0]) if norm.op_type == "BatchNormalization" else None
        if gemm is None or read.count(norm.input[0]) > 1:
            return None
        names = [*norm.input[1:], *filter(None, gemm.input[1:])]
        stored = [values for values in map(editor.stored, names) if values is not None]
        if len(stored) < len(names):
            return None
        gain, shift, mean, variance, weights, *bias = stored
        settings = attributes_of(gemm) | attributes_of(norm)
        scale = gain / np.sqrt(variance + settings.get("epsilon", 1e-5))
        weights = (
            settings.get("alpha", 1) * (weights if settings.get("transB") else weights.T) * scale[:, None]
        )
        shift = shift + (settings.get("beta", 1) * sum(bias) - mean) * scale
        operands = gemm.input[0], editor.constant(weights), editor.constant(shift)
        return editor.node("Gemm", *operands, transA=settings.get("transA", 0), transB=1)

    editor.rewrite(visit)


def remove_quantizers(model: LazyModel, traced: Trace) -> None:
    """Removes the quantizers of activations, in place. One that served as a nonlinearity becomes a ReLU.

    Inputs and outputs keep their types. The quantizers of weights stay, for `fold_constants`.
    """
    for node in traced.nodes:
        if node.operator.startswith(_PACKED_WEIGHT_OPS):
            cause = "keeps its weights packed"
        elif (
            isinstance(node, Node) and KINDS[node.op] in PRODUCT_KINDS and node[0].dtype != TensorProto.FLOAT
        ):
            cause = f"computes in {TensorProto.DataType.Name(node[0].dtype).lower()}"
        else:
            continue
        raise NotImplementedError(
            f"{node.operator} {node.name!r} {cause}, so the model cannot be converted to floats; "
            "give its fp32 original"
        )
    remover = _QuantizerRemover(model.editor(), traced)
    remover.editor.rewrite(remover.visit)


def fold_constants(model: LazyModel) -> None:
    """Folds constants in place, or else a library would keep quantized weights as integers and use those."""
    graph = model.proto.graph
    activations = dependents(graph, (value.name for value in graph.input))
    constant_nodes = [node for node in graph.node if activations.isdisjoint(node.output)]
    other_nodes = [node for node in graph.node if not activations.isdisjoint(node.output)]
    wanted = {value.name for value in graph.output}.union(*map(reads, other_nodes))
    names = [name for node in constant_nodes for name in node.output if name in wanted]
    if not names:
        return
    outputs = [onnx.ValueInfoProto(name=name) for name in names]
    constants = helper.make_model(
        helper.make_graph(constant_nodes, "constants", [], outputs, graph.initializer),
        opset_imports=model.proto.opset_import,
        ir_version=model.proto.ir_version,
    )
    with errors_as_unsupported("onnxruntime"):
        values = plain_session(LazyModel(constants, model.read, model.label)).run(None, {})
    graph.ClearField("node")
    graph.node.extend(other_nodes)
    graph.initializer.extend(map(numpy_helper.from_array, values, names))
    model.editor().rewrite(lambda node: None)  # this removes the constants that nothing reads now


class _QuantizerRemover:
    def __init__(self, editor: Editor, traced: Trace) -> None:
        self.editor, self.tensors = editor, traced.tensors
        self.graph_outputs = {value.name for value in editor.graph.output}
        self.producers = {name: node.op_type for node in editor.graph.node for name in node.output}
        self.now_float: set[str] = set()  # tensors that held integer codes, and now hold floats
        self.fixed_type = set(self.graph_outputs)  # tensors that must keep their types
        for node in reversed(editor.graph.node):
            if node.op_type != "DequantizeLinear" and not (
                _only_moves_data(node) and self.fixed_type.isdisjoint(node.output)
            ):
                self.fixed_type.update(node.input)
        self.product_dependents = dependents(
            editor.graph, (), lambda node: KINDS.get(node.op_type) in PRODUCT_KINDS
        )

    def visit(self, node: onnx.NodeProto) -> str | None:
        if not node.input or node.input[0] not in self.tensors or self.tensors[node.input[0]].constant:
            return None
        x = node.input[0]
        if node.op_type == "DequantizeLinear":
            return x if x in self.now_float else None
        if _only_moves_data(node) and x in self.now_float:
            self.now_float.update(node.output)
        elif node.op_type == "QuantizeLinear" and node.output[0] not in self.fixed_type:
            self.now_float.add(node.output[0])
            zero = self.editor.stored(node.input[2]) if len(node.input) > 2 else np.zeros((), np.uint8)
            clips = zero is not None and zero.dtype.kind in "iu" and (zero == np.iinfo(zero.dtype).min).all()
            return self._replace_with_activation(node) if clips else x
        elif is_qonnx(node):
            return self._replace_with_activation(node)
        return None

    def _replace_with_activation(self, node: onnx.NodeProto) -> str:
        x = node.input[0]
        producer = self.producers.get(x, "")
        is_linear = KINDS.get(producer) in PRODUCT_KINDS or producer in ("BatchNormalization", "Add", "Mul")
        if not is_linear or x not in self.product_dependents or node.output[0] in self.graph_outputs:
            return x
        # A MultiThreshold has absorbed the norm that kept the sums from growing.
        if node.op_type == "MultiThreshold":
            return self.editor.node("Clip", x, self.editor.constant(0), self.editor.constant(6))
        return self.editor.node("Relu", x)


def _only_moves_data(node: onnx.NodeProto) -> bool:
    return node.op_type in _DATA_MOVEMENT_OPS or KINDS.get(node.op_type) == "view"
