"""What the contract leaves open about the libraries: their rival paths, and that each runs at its best."""

import dataclasses
import json
import os
import platform
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tierbench_kernels as tk
from support import OLD_ONNXRUNTIME
from tierbench_kernels.backend import FP16_SUMS, Constants, Format, Request
from tierbench_kernels.backends import peer as peer_helpers
from tierbench_kernels.backends.layouts import from_stored, stored_shape, to_stored
from tierbench_kernels.problem import ConvProblem, Epilogue, GemmProblem
from tierbench_kernels.reference import answer, random_operands
from tierbench_kernels.registry import open_backend
from tierbench_kernels.testing import checks, problems

PEERS = ["onnxruntime", "openvino", "torch"]
RIVALS = [("onnxruntime", "u8s8"), ("openvino", "quantized"), ("torch", "quantized")]
GEMM = GemmProblem(m=40, n=48, k=64)
CONV = ConvProblem(height=9, width=11, channels=64, filters=48, kernel=(3, 3), padding=(1, 1, 1, 1))


def peer(name, threads=1):
    try:
        return open_backend(name, threads)
    except tk.UnavailableError as error:
        pytest.skip(str(error))


def typed(problem, precision):
    return dataclasses.replace(problem, precision=precision)


def prepared(backend, problem, algorithm=None):
    """The step and its call, which has run once."""
    inputs, constants = random_operands(problem, seed=1)
    step = backend.prepare(problem, constants, algorithm=algorithm)
    tensors = [backend.upload(*pair) for pair in zip(inputs, step.inputs, strict=True)]
    call = step.bind(tensors, backend.allocate(problem.output.shape, step.output))
    call()
    return step, call


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_blocked_channels_are_filled_up_with_zeros():
    image = np.arange(1, 7, dtype=np.float32).reshape(1, 1, 2, 3)
    form = Format("fp32", "nchw2c")
    stored = to_stored(image, form)
    assert stored.shape == stored_shape(image.shape, form) == (1, 4, 1, 2)
    assert stored.ravel().tolist() == [1, 2, 4, 5, 3, 0, 6, 0]
    restored = np.empty_like(image)
    from_stored(stored, form, restored)
    np.testing.assert_array_equal(restored, image)


@pytest.mark.parametrize(("name", "algorithm"), RIVALS)
@settings(max_examples=25)
@given(problem=problems.convs("int8") | problems.gemms("int8"))
def test_fast_int8_paths_are_exact_where_they_cannot_saturate(name, algorithm, problem):
    """Without VNNI, oneDNN may halve the weights, and then adds pairs of products in 16 bits."""
    assume(not (OLD_ONNXRUNTIME and name == "onnxruntime" and problem.kind == "conv"))
    if problem.kind == "gemm":
        problem = dataclasses.replace(problem, batch=1, constant=True)
    inputs, constants = random_operands(problem, seed=1)
    constants = Constants(constants.weights // 4 * 2)
    result = checks.run(peer(name), problem, inputs, constants, algorithm)
    assert answer(problem, inputs, constants).mismatch(result) is None


@settings(max_examples=25)
@given(data=st.data(), requantizes=st.booleans())
def test_onnxruntime_multiplies_signed_bytes_exactly(data, requantizes):
    epilogue = st.just(Epilogue(scale=True, output="int8") if requantizes else None)
    gemms = problems.gemms("int8", epilogue).filter(lambda problem: problem.constant or not requantizes)
    problem = data.draw(gemms | problems.convs("int8", epilogue))
    assume(not (OLD_ONNXRUNTIME and problem.kind == "conv" and not requantizes))
    backend = peer("onnxruntime")
    checks.check(backend, problem, algorithm="s8s8")
    assert prepared(backend, problem, "s8s8")[0].inputs[0].element == "int8"


@pytest.mark.parametrize(("machine", "default"), [("x86_64", "u8u8"), ("aarch64", "s8s8"), ("arm64", "s8s8")])
def test_onnxruntime_s_default_is_signed_on_arm(monkeypatch, machine, default):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    assert prepared(peer("onnxruntime"), typed(GEMM, "int8"))[0].variant == f"MatMulInteger {default}"


def peer_with(name, precision):
    backend = peer(name)
    if precision not in backend.capabilities.precisions["conv"]:
        pytest.skip(f"hardware: {name} has no {precision} kernels for this processor")
    return backend


@pytest.mark.parametrize("name", ["openvino", "torch"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("problem", [GEMM, CONV], ids=["gemm", "conv"])
def test_rounded_results_pass_and_a_dropped_product_does_not(name, precision, problem):
    backend, problem = peer_with(name, precision), typed(problem, precision)
    inputs, constants = random_operands(problem, seed=1)
    step = backend.prepare(problem, constants)
    assert (step.output.element, step.weight_bytes // problem.weights.size) == (precision, 2)
    algorithm = next(iter(backend.capabilities.algorithms.get(precision, ())), None)
    right = answer(problem, inputs, constants, algorithm).stored_as(precision)
    assert right.mismatch(checks.run(backend, problem, inputs, constants)) is None
    constants.weights.reshape(problem.depth, -1)[-1] = 0
    assert right.mismatch(checks.run(backend, problem, inputs, constants))


@pytest.mark.parametrize("name", ["openvino", "torch"])
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="hardware: it holds oneDNN to AVX2")
def test_a_type_that_the_processor_lacks_is_not_offered(name):
    peer(name)
    printed = python(f"""
import os
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
from tierbench_kernels.registry import open_backend
print(*open_backend({name!r}).capabilities.precisions["gemm"])
""")
    assert printed.split() == ["fp32", "int8"]


@pytest.mark.parametrize("depth", [1, 7, 64, 1024])
def test_fp16_sums_have_a_tolerance_of_their_own_that_a_dropped_product_fails(depth):
    problem = GemmProblem(m=128, n=128, k=depth, precision="fp16")
    (x,), constants = random_operands(problem, seed=1)
    sums = before = np.zeros(problem.output.shape, np.float16)
    for column, row in zip(x.T.astype(np.float64), constants.weights.astype(np.float64), strict=True):
        before, sums = sums, (sums + np.outer(column, row)).astype(np.float16)
    right = answer(problem, [x], constants, FP16_SUMS).stored_as("fp16")
    assert right.mismatch(sums) is None
    assert right.mismatch(before)
    assert depth == 1 or answer(problem, [x], constants).stored_as("fp16").mismatch(sums)


@pytest.mark.parametrize(("machine", "algorithms"), [("x86_64", {}), ("aarch64", {"fp16": (FP16_SUMS,)})])
def test_libraries_are_allowed_fp16_sums_only_on_arm(monkeypatch, machine, algorithms):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    assert peer_helpers.fp16_algorithms() == algorithms


def test_a_kernel_that_onnxruntime_lacks_is_unsupported(monkeypatch):
    def lacking(*_):
        raise onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented("no implementation")

    if not OLD_ONNXRUNTIME:
        monkeypatch.setattr(onnxruntime, "InferenceSession", lacking)
    with pytest.raises(NotImplementedError, match="has no ConvInteger for these types"):
        prepared(peer("onnxruntime"), typed(CONV, "int8"), "u8s8")


@pytest.mark.parametrize("name", ["openvino", "torch"])
def test_sums_that_fp32_would_round_are_refused(name):
    peer(name)
    weights = np.full((1, 1, 1024, 1), -128, np.int8)
    x = np.full((1, 1, 1, 1024), -128, np.int8)
    assert tk.Conv2d(weights, precision="int8", backend=name)(x).item() == 2**24
    with pytest.raises(NotImplementedError, match=r"2\^24"):
        tk.Conv2d(np.full((1, 1, 1025, 1), -128, np.int8), precision="int8", backend=name)


@given(problem=problems.gemms("fp32"))
def test_torch_runs_packed_mkl(problem):
    backend = peer("torch")
    if "mkl" not in backend.capabilities.algorithms["fp32"]:
        pytest.skip("hardware: this torch has no MKL")
    checks.check(backend, dataclasses.replace(problem, batch=1, constant=True), algorithm="mkl")


@given(data=st.data(), scale=st.booleans())
def test_onnxruntime_requantizes(data, scale):
    epilogue = st.just(Epilogue(scale=scale, output="int8"))
    gemms = problems.gemms("int8", epilogue).filter(lambda problem: problem.constant)
    checks.check(peer("onnxruntime"), data.draw(gemms | problems.convs("int8", epilogue)))


@pytest.mark.parametrize(
    "problem",
    [
        dataclasses.replace(GEMM, epilogue=Epilogue(scale=True, output="int8")),
        dataclasses.replace(GEMM, precision="int8", epilogue=Epilogue(scale=True)),
        dataclasses.replace(GEMM, precision="int8", epilogue=Epilogue(output="binary")),
    ],
)
def test_onnxruntime_refuses_other_epilogues(problem):
    with pytest.raises(NotImplementedError, match="fuses only"):
        prepared(peer("onnxruntime"), problem)


@given(data=st.data(), kernel=st.tuples(st.integers(1, 5), st.integers(1, 5)))
def test_openvino_convolves_bits(data, kernel):
    problems = st.builds(
        ConvProblem,
        precision=st.just("binary"),
        batch=st.integers(1, 2),
        height=st.integers(kernel[0], 12),
        width=st.integers(kernel[1], 20),
        channels=st.sampled_from([8, 24, 32, 40, 64, 136]),
        filters=st.sampled_from([1, 15, 16, 33, 100]),
        kernel=st.just(kernel),
        stride=st.tuples(st.integers(1, 2), st.integers(1, 2)),
        padding=st.tuples(*[st.integers(0, size // 2) for size in kernel * 2]),
        pad_value=st.sampled_from([0, -1, 1]),
    )
    problem = data.draw(problems)
    inputs, constants = random_operands(problem, seed=1)
    result = checks.run(peer("openvino"), problem, inputs, constants)
    assert answer(problem, inputs, constants).mismatch(result) is None


@pytest.mark.parametrize("name", PEERS)
@pytest.mark.parametrize("problem", [GEMM, CONV, typed(GEMM, "int8"), typed(CONV, "int8")], ids=repr)
def test_a_step_has_its_own_copy_of_the_weights(name, problem):
    """Cold copies are made from one array, and would be warm if steps read it in place."""
    backend = peer(name)
    inputs, constants = random_operands(problem, seed=1)
    right = answer(problem, inputs, constants)
    step = backend.prepare(problem, constants)
    constants.weights[...] = 0
    output = backend.allocate(problem.output.shape, step.output)
    step.bind([backend.upload(inputs[0], step.inputs[0])], output)()
    result = np.empty(problem.output.shape, problem.output.element.dtype)
    backend.download(output, result)
    assert right.mismatch(result) is None


@pytest.mark.parametrize("name", PEERS)
def test_steps_chain_in_the_library_s_own_layout(name):
    backend, problem = peer(name), dataclasses.replace(CONV, filters=CONV.channels)
    (x,), constants = random_operands(problem, seed=1)
    step = backend.prepare(problem, constants)
    assert step.inputs == (step.output,)
    middle, last = (backend.allocate(x.shape, step.output) for _ in range(2))
    backend.time([step.bind([backend.upload(x, step.output)], middle), step.bind([middle], last)])
    y, z = np.empty_like(x), np.empty_like(x)
    backend.download(middle, y)
    backend.download(last, z)
    assert answer(problem, [y], constants).mismatch(z) is None


@pytest.mark.torch
def test_taps_on_padding_are_not_counted_as_executed():
    step, _ = prepared(peer("torch"), CONV)
    assert step.executed_ops == 2 * (3 * 9 - 2) * (3 * 11 - 2) * 64 * 48


def test_bytes_are_those_really_stored():
    step, _ = prepared(peer("openvino"), typed(CONV, "binary"))
    assert (step.weight_bytes, step.activation_bytes) == (9 * 64 * 48 // 8, 4 * 99 * (64 + 48))
    step, _ = prepared(peer("openvino"), typed(CONV, "int8"), "quantized")
    assert (step.weight_bytes, step.activation_bytes) == (9 * 64 * 48, 99 * (64 + 4 * 48))


@pytest.mark.parametrize("problem", [GEMM, CONV, typed(GEMM, "int8"), typed(CONV, "int8")], ids=repr)
def test_onnxruntime_times_one_node(problem, monkeypatch, tmp_path):
    backend = peer("onnxruntime")
    options = backend._session_options()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    monkeypatch.setattr(backend, "_session_options", lambda: options)
    prepared(backend, problem)  # the session writes its profile as it is freed
    (profile,) = tmp_path.iterdir()
    assert len([event for event in json.loads(profile.read_text()) if event["cat"] == "Node"]) == 1


@pytest.mark.parametrize(
    ("problem", "algorithm", "expected"),
    [
        (GEMM, None, ["FullyConnected f32"]),
        (CONV, None, ["Convolution f32"]),
        (dataclasses.replace(CONV, channels=48, groups=48), None, ["GroupConvolution f32"]),
        (typed(GEMM, "bf16"), None, ["FullyConnected bf16"]),
        (typed(CONV, "bf16"), None, ["Convolution bf16"]),
        (typed(GEMM, "fp16"), None, ["FullyConnected f16"]),
        (typed(CONV, "fp16"), None, ["Convolution f16"]),
        (typed(GEMM, "int8"), "quantized", ["FullyConnected i8"]),
        (typed(CONV, "int8"), "quantized", ["Convolution i8"]),
        (typed(CONV, "binary"), None, ["BinaryConvolution u1", "FakeQuantize f32"]),
    ],
)
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="hardware: the kernels' names are those of x86")
def test_openvino_times_only_the_kernel_in_its_precision(problem, algorithm, expected):
    backend = peer_with("openvino", problem.precision)
    model, _ = backend._compile(Request(problem, random_operands(problem, seed=1)[1], None, None, algorithm))
    settings = backend.settings(model.output.element) | {"PERF_COUNT": True}
    request = backend._core.compile_model(model.model, "CPU", settings)
    request = request.create_infer_request()
    request.infer()
    ran = [
        f"{node.node_type.partition('Quantized')[0]} {node.exec_type.rpartition('_')[2].lower()}"
        for node in request.profiling_info
        if node.status == node.Status.EXECUTED
    ]
    assert sorted(ran) == expected


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "int8"])
@pytest.mark.parametrize("problem", [GEMM, CONV], ids=["gemm", "conv"])
def test_torch_times_one_primitive_and_no_reorder(problem, precision, capfd):
    backend, problem = peer_with("torch", precision), typed(problem, precision)
    import torch

    _, call = prepared(backend, problem, "quantized" if problem.precision == "int8" else None)
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        call()
    ran = [line.partition(",exec,cpu,")[2].split(",")[0] for line in capfd.readouterr().out.splitlines()]
    assert list(filter(None, ran)) in (["convolution"], ["matmul"], ["inner_product"])


def test_torch_borrows_its_thread_count():
    peer("torch")
    import torch

    before = torch.get_num_threads()
    backend, seen = peer("torch", before + 1), []
    backend.time([lambda: seen.append(torch.get_num_threads())])
    tk.Gemm(np.ones((3, 2)), backend="torch", threads=before + 1)(np.ones((1, 3)))
    assert (seen, torch.get_num_threads()) == ([before + 1], before)


def test_openvino_leaves_its_caller_s_affinity_and_never_loads_its_telemetry(tmp_path):
    peer("openvino")
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('the telemetry was imported')")
    python(f"""
import os, sys
sys.path.insert(0, {str(tmp_path)!r})
import tierbench_kernels as tk
affinity = getattr(os, "sched_getaffinity", lambda _: None)
before = affinity(0)
assert tk.Gemm([[2.0]], backend="openvino", threads=2)([[3.0]]) == 6
assert affinity(0) == before and "openvino_telemetry" not in sys.modules
""")


@pytest.mark.parametrize(
    ("name", "command"),
    [("onnxruntime", "pip install onnxruntime"), ("openvino", '".[openvino]"'), ("torch", '".[torch]"')],
)
def test_a_missing_package_disables_its_backend_alone(name, command):
    printed = python(f"""
import sys
sys.modules[{name!r}] = None
import tierbench_kernels as tk
assert tk.Gemm([[2.0]], backend="numpy")([[3.0]]) == 6
assert not any(sys.modules.get(name) for name in {PEERS!r})
try:
    tk.Gemm([[2.0]], backend={name!r})
except tk.UnavailableError as error:
    print(error)
""")
    assert command in printed


@pytest.mark.parametrize("name", PEERS)
def test_a_selector_is_refused(name):
    with pytest.raises(ValueError, match="takes no selector"):
        open_backend(f"{name}:avx2")
