"""What the passes promise beyond the contract, and whether the reference means what ONNX does."""

import itertools
import json

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from targets import open_target, target_names
from tierbench_kernels.backend import Capabilities, Constants
from tierbench_kernels.problem import (
    ConcatProblem,
    ElementwiseProblem,
    Epilogue,
    NormProblem,
    PoolProblem,
    TransposeProblem,
    problem_from_dict,
)
from tierbench_kernels.problem.moves import CopyProblem, GatherProblem, PadProblem
from tierbench_kernels.problem.passes import ARITY, ReduceProblem, RotaryProblem
from tierbench_kernels.problem.upsampling import RESIZE_CHOICES, ResizeProblem, TransposedConvProblem
from tierbench_kernels.reference import random_operands
from tierbench_kernels.registry import open_backend
from tierbench_kernels.testing.checks import check, run
from tierbench_kernels.weightless import transposed_sums, values_of

every_native = pytest.mark.parametrize("name", [name for name in target_names() if name.startswith("native")])
TO_INT8 = Epilogue(scale=True, bias=True, output="int8")
IMAGE = {"height": 57, "width": 55}
LARGE = [
    *(
        PoolProblem(
            operation="average", channels=c, kernel=(57, 55), batch=n, precision=p, epilogue=TO_INT8, **IMAGE
        )
        for c, n, p in [(32, 1, "fp32"), (72, 1, "int8"), (13, 2, "bf16")]
    ),
    *(
        TransposeProblem(shape=(2, c, 57, 55), order=(0, 2, 3, 1), precision=p)
        for c, p in [(3, "fp32"), (3, "int8"), (4, "fp16")]
    ),
    ElementwiseProblem(operation="mul", shape=(2, 900, 24), input_shapes=((2, 900, 24), (2, 1, 24))),
    NormProblem(
        operation="layer-norm", shape=(5, 9001), epilogue=Epilogue(scale=True, bias=True), epsilon=0.5
    ),
    ReduceProblem(operation="sum", shape=(200, 300)),
    RotaryProblem(shape=(3, 200, 64), angle_shape=(200, 64), rotated=64),
    ConcatProblem(rows=2, widths=(20000, 5, 30000)),
    CopyProblem.sliced((90000,), (slice(7, -3),)),
    PadProblem(shape=(1, 57, 55, 24), before=(0, 1, 2, 0), after=(0, 3, 1, 0), value=0.5),
    GatherProblem(shape=(50, 384), index_shape=(2, 128), precision="int8", epilogue=Epilogue(scale=True)),
    ResizeProblem(channels=3, scales=(2.0, 2.0), mode="linear", **IMAGE),
    TransposedConvProblem(channels=8, filters=5, kernel=(4, 4), stride=(2, 2), **IMAGE),
]


def elementwise(operation, *inputs):
    shapes = tuple(each.shape for each in inputs)
    return ElementwiseProblem(operation=operation, shape=np.broadcast_shapes(*shapes), input_shapes=shapes)


def by_onnxruntime(operator, images, constants, **attributes):
    """Runs one operator on NHWC images. A constant of None is an input that is left out."""
    names = ["" if each is None else f"c{index}" for index, each in enumerate(constants)]
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", *names], ["y"], **attributes)],
        operator,
        *([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy"),
        [numpy_helper.from_array(each, name) for each, name in zip(constants, names, strict=True) if name],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {"x": images.transpose(0, 3, 1, 2).copy()})[0].transpose(0, 2, 3, 1)


@every_native
def test_passes_that_span_blocks_and_threads(name):
    for problem in LARGE:
        check(open_target(name, 3), problem)


def test_every_problem_survives_json():
    for problem in LARGE:
        assert problem_from_dict(json.loads(json.dumps(problem.to_dict()))) == problem
    assert "epsilon" not in NormProblem(operation="softmax", shape=(3,)).to_dict()


@every_native
def test_every_elementwise_operation(name):
    for operation, count in ARITY.items():
        check(open_target(name, 1), elementwise(operation, *[np.empty((9, 131))] * count))


@every_native
def test_elementary_functions_over_their_whole_range(name):
    positive, signed = np.float32(np.geomspace(1e-44, 3e38, 999)), np.float32(np.linspace(-85, 88.7, 999))
    for operation, x in [("log", positive), ("sqrt", positive), ("exp", signed), ("erf", signed / 20)]:
        check(open_target(name, 1), elementwise(operation, x), ([x], Constants()))
    x = np.float32([0, -0.0, 1, -1, 2.5, -2.5, 200, -200, np.inf, -np.inf, np.nan])
    exponents = np.float32([[0], [1], [2], [3], [-1], [-2], [0.5]])
    with np.errstate(all="ignore"):
        for operation, inputs, wanted in [
            ("log", [x], np.log(x)),
            ("exp", [x], np.exp(x)),
            ("pow", [x[:9], exponents], np.power(x[:9], exponents)),
        ]:
            result = run(open_target(name, 1), elementwise(operation, *inputs), inputs, Constants())
            np.testing.assert_allclose(result, wanted, rtol=1e-5)


@every_native
@pytest.mark.parametrize("width", [3, 384, 5001])
def test_layer_norm_keeps_its_accuracy_under_a_large_mean(name, width):
    problem = NormProblem(operation="layer-norm", shape=(4, width))
    (x,), constants = random_operands(problem, seed=4)
    x += np.float32([[0], [100], [-1e4], [3e5]])
    check(open_target(name, 1), problem, ([x], constants))


@pytest.mark.parametrize("index", [5, -6, 2**31 - 1, -(2**31)])
def test_an_index_out_of_range_is_an_error(index):
    problem, table = GatherProblem(shape=(5, 8), index_shape=(2,)), Constants(np.zeros((5, 8), np.float32))
    with pytest.raises(ValueError, match=f"index {index} is outside an axis of 5"):
        run(open_backend("native"), problem, [np.int32([0, index])], table)


def test_a_copy_stays_inside_its_input():
    for strides, offset in [((2,), 0), ((-1,), 3), ((1,), 4)]:
        with pytest.raises(ValueError, match="not all inside"):
            CopyProblem(source_shape=(8,), shape=(5,), strides=strides, offset=offset)


def test_copies_mean_what_numpy_does():
    x, slices = np.arange(24.0).reshape(4, 1, 6), np.s_[3:0:-2, :, 1::2]
    for problem, wanted in [
        (CopyProblem.sliced(x.shape, slices), x[slices]),
        (CopyProblem.expanded(x.shape, (2, 4, 3, 6)), np.broadcast_to(x, (2, 4, 3, 6))),
        (CopyProblem.tiled(x.shape, (2, 3, 2)), np.tile(x, (2, 3, 2))),
    ]:
        assert values_of(problem, [x], Constants())[0].ravel().tolist() == wanted.ravel().tolist()


def test_a_backend_has_only_the_norms_that_it_lists():
    offered = Capabilities({"norm": ("fp32",)})
    assert offered.lacks(NormProblem(operation="rms-norm", shape=(4,))) == "no rms-norm kernel"
    assert offered.lacks(NormProblem(operation="softmax", shape=(4,))) is None


@pytest.mark.parametrize("target", [{"sizes": (13, 4)}, {"scales": (2.0, 1.6)}, {"sizes": (1, 18)}])
def test_resizing_agrees_with_onnxruntime(target):
    for mode, coordinates, rounding in itertools.product(*RESIZE_CHOICES.values()):
        if mode != "nearest" and (rounding != "floor" or coordinates == "tf_half_pixel_for_nn"):
            continue
        problem = ResizeProblem(
            height=7, width=9, channels=2, mode=mode, coordinates=coordinates, rounding=rounding, **target
        )
        inputs, constants = random_operands(problem, seed=5)
        given = (
            [np.float32([1, 1, *problem.scales])]
            if problem.scales
            else [None, np.int64([1, 2, *problem.sizes])]
        )
        attributes = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
        wanted = by_onnxruntime("Resize", inputs[0], [None, *given], **attributes)
        np.testing.assert_allclose(
            values_of(problem, inputs, constants)[0], wanted, atol=1e-5, err_msg=repr(problem)
        )


def test_transposed_convolution_agrees_with_onnxruntime():
    geometry = {"stride": (2, 3), "padding": (1, 0, 2, 1), "output_padding": (1, 2), "dilation": (2, 1)}
    problem = TransposedConvProblem(
        height=5, width=4, channels=6, filters=4, groups=2, kernel=(3, 2), **geometry
    )
    (x,), constants = random_operands(problem, seed=6)
    weights = constants.weights.reshape(3, 2, 3, 2, 2).transpose(3, 2, 4, 0, 1).reshape(6, 2, 3, 2)
    attributes = dict(zip(("strides", "pads", "output_padding", "dilations"), geometry.values(), strict=True))
    wanted = by_onnxruntime("ConvTranspose", x, [weights], group=2, **attributes)
    np.testing.assert_allclose(
        transposed_sums(problem, x.astype(float), constants.weights), wanted, atol=1e-5
    )
    assert problem.macs == x.size * 2 * 6
