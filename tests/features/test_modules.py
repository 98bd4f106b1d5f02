"""PyTorch modules as models."""

import copy
import subprocess
import sys
import tempfile
import threading
import warnings
from importlib.util import find_spec

import pytest

import tierbench
from tierbench import InputError
from tierbench.results import to_json

torch = pytest.importorskip("torch")
nn = torch.nn
QUICK = {"threads": [1], "budget_seconds": 0.05}


class Block(nn.Module):
    def __init__(self, channels, filters, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(channels, filters, 3, stride, 1, bias=False), nn.BatchNorm2d(filters)
        self.conv2, self.bn2 = nn.Conv2d(filters, filters, 3, 1, 1, bias=False), nn.BatchNorm2d(filters)
        self.relu = nn.ReLU(inplace=True)
        shortcut = nn.Conv2d(channels, filters, 1, stride, bias=False), nn.BatchNorm2d(filters)
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

    def forward(self, x):
        return self.relu(self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


class ResNet(nn.Module):
    """ResNet-18, at a width of 64."""

    def __init__(self, width):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
        self.maxpool, self.avgpool = nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(1)
        for stage in range(4):
            filters, stride = width << stage, 2 if stage else 1
            blocks = Block(filters // stride, filters, stride), Block(filters, filters, 1)
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
        self.fc = nn.Linear(8 * width, 1000)

    def forward(self, x):
        x = self.maxpool(self.bn1(self.conv1(x)).relu())
        return self.fc(self.avgpool(self.layer4(self.layer3(self.layer2(self.layer1(x))))).flatten(1))


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleDict({side: nn.ModuleDict({"fc": nn.Linear(8, 4)}) for side in ("a", "b")})
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, left, right, unused=None, double=False):
        self.calls += 1
        summed = self.towers["a"]["fc"](left) + self.towers["b"]["fc"](right)
        return {"sum": summed * (2 if double else 1), "nothing": None}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.fc, self.function = nn.Linear(8, 8), function

    def forward(self, x):
        return self.function(self.fc(x))


def encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


def own_export(module, example, path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module.eval(), (example,), path, dynamo=False)
    return tierbench.inspect(path)


def counts(found):
    products = [(layer.kind, layer.shape, layer.macs, layer.weights) for layer in found.layers if layer.macs]
    return found.macs, found.weights, found.weight_bytes, found.activation_bytes, found.uncounted, products


@pytest.fixture(autouse=True)
def leaves_no_files(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("temporary")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield
    assert not list(folder.glob("tierbench*"))


def test_a_resnet_counts_as_its_export_and_as_torch_counts_it(tmp_path):
    from torch.utils.flop_counter import FlopCounterMode

    module, image = ResNet(16), torch.randn(1, 3, 224, 224)
    found = tierbench.inspect(module, example_inputs=image)
    assert counts(found) == counts(own_export(module, image, tmp_path / "own.onnx"))
    with FlopCounterMode(display=False) as counter:
        module(image)
    assert 2 * found.macs == counter.get_total_flops()
    weighted = {
        name: each for name, each in module.named_modules() if isinstance(each, nn.Conv2d | nn.Linear)
    }
    assert {layer.name: layer.weights for layer in found.layers if layer.macs} == {
        name: each.weight.numel() for name, each in weighted.items()
    }
    assert {"layer1.0.relu", "layer1.0.relu#2", "layer1.0/Add"} <= {layer.name for layer in found.layers}


def test_an_encoder_counts_as_its_export_and_by_closed_form(tmp_path):
    module, tokens = encoder(), torch.randn(3, 10, 32)
    new = tierbench.inspect(module, example_inputs=tokens)
    for weights in module.parameters():  # its layers start out equal, and a plain export merges them
        nn.init.normal_(weights)
    found = tierbench.inspect(module, example_inputs=tokens)
    assert counts(new) == counts(found)
    assert counts(found) == counts(own_export(module, tokens, tmp_path / "own.onnx"))
    assert found.weights == 2 * (4 * 32 * 32 + 2 * 32 * 64)
    assert found.macs == 3 * 10 * (found.weights + 2 * 2 * 10 * 32)
    assert tierbench.inspect(module, example_inputs=tokens[:1], batch=6).macs == 2 * found.macs
    assert "layers.1.linear2" in {layer.name for layer in found.layers if layer.macs}


@pytest.mark.parametrize("spelling", [tuple, list, dict])
def test_the_module_its_inputs_and_torch_are_left_as_they_were(spelling):
    module, given = Towers(), {"left": torch.randn(2, 8), "right": torch.randn(2, 8)}
    module.towers["a"].eval()
    before, random = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    found = tierbench.inspect(module, example_inputs=given if spelling is dict else spelling(given.values()))
    assert found.inputs == {"left": [2, 8], "right": [2, 8]}
    assert [layer.name for layer in found.layers if layer.macs] == ["towers.a.fc", "towers.b.fc"]
    assert module.training and not module.towers["a"].training
    assert all(torch.equal(value, before[name]) for name, value in module.state_dict().items())
    assert torch.equal(torch.get_rng_state(), random) and torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize(
    ("model", "examples", "message"),
    [
        (nn.Linear(8, 8), None, "Linear: a module needs example_inputs"),
        (nn.Linear(8, 8), (1, 8), "this tuple holds no tensor"),
        (nn.Linear(8, 8), torch.ones(1, 7), "Linear: fails on example_inputs .*shapes"),
        (nn.Linear(8, 8), {"x": torch.ones(1, 8)}, "fails on example_inputs .*'x'"),
        (Function(threading.Lock()), torch.ones(1, 8), "Function: cannot be copied .*lock"),
        (Function(torch.linalg.svdvals), torch.ones(8, 8), "cannot be exported to ONNX .*svd"),
        (Function(lambda x: None), torch.ones(8, 8), "returns no tensor"),
        (nn.Linear(8, 8, device="meta"), torch.ones(1, 8), "on the meta device"),
        (nn.Linear, torch.ones(1, 8), "a type is not a model"),
        ("cnv", torch.ones(1, 8), "example_inputs is for a torch.nn.Module"),
    ],
)
def test_bad_input_is_explained(model, examples, message, capfd):
    with pytest.raises(InputError, match=message):
        tierbench.inspect(model, example_inputs=examples)
    assert capfd.readouterr().out == ""


def test_an_operator_that_the_tracer_lacks_is_exported_all_the_same():
    module = nn.Sequential(nn.Linear(8, 8), nn.RMSNorm(8), Function(torch.relu))
    found = tierbench.inspect(module, example_inputs=torch.randn(1, 8))
    assert {layer.name: layer.macs for layer in found.layers if layer.macs} == {"0": 64, "2.fc": 64}


def test_layers_are_timed_by_module_name_in_pytorch_and_beside_it():
    module = nn.Sequential(Block(8, 8, 1), Block(8, 8, 1))
    backends = ["torch", "onnxruntime", "native", *["openvino"] * bool(find_spec("openvino"))]
    results = tierbench.layers(module, example_inputs=torch.randn(1, 8, 8, 8), backends=backends, **QUICK)
    wholes = {each.backend: each for each in results.records if each.tier == 3}
    assert {name: each.status for name, each in wholes.items()} == dict.fromkeys(backends, "ok")
    assert wholes["torch"].variant == "eager" and wholes["torch"].checked_after_timing
    assert len({each.rounds for each in wholes.values()}) == 1
    timed = {(each.backend, each.scope, each.name) for each in results.records if each.seconds}
    assert {("torch", "layer", "1.conv2"), ("torch", "layer", "1.bn2"), ("torch", "block", "1")} <= timed
    assert {(backend, "layer", "1.conv2") for backend in backends} <= timed
    assert tempfile.tempdir not in to_json(results)


class MakesFp32(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(16, 16)

    def forward(self, x):
        return self.dense(x.float().relu())


@pytest.mark.parametrize(
    ("make", "variant"), [(lambda: nn.Linear(16, 16), "eager"), (MakesFp32, "eager, autocast")]
)
def test_a_module_runs_in_bf16_converted_or_else_under_autocast(tmp_path, make, variant):
    from tierbench.models.feeds import generated_inputs
    from tierbench.models.pytorch.files import export_module
    from tierbench.models.spec import ModelSpec
    from tierbench.runtimes.reference import Reference, mismatch
    from tierbench.runtimes.registry import open_backend, open_session

    files = export_module(make(), torch.randn(4, 16), tmp_path / "module.onnx", timed=True)
    spec = ModelSpec(str(files.onnx_path), module=files, retyped="bf16")
    session, inputs = (
        open_session(open_backend("torch", torch.get_num_threads()), spec),
        generated_inputs(spec),
    )
    outputs, expected = session.run(inputs), Reference(spec).expected(inputs)
    assert (session.facts.variant, session.facts.floats) == (variant, "bf16")
    assert mismatch(outputs, expected, floats="bf16") is None
    assert mismatch(outputs, expected)  # fp32's tolerance refuses it, so it did compute in bf16


def test_pytorch_keeps_its_fused_encoder_while_it_is_profiled(tmp_path):
    from tierbench.models.pytorch.files import export_module
    from tierbench.models.spec import ModelSpec
    from tierbench.runtimes.registry import open_session
    from tierbench_kernels.registry import open_backend

    files = export_module(encoder(), torch.randn(1, 10, 32), tmp_path / "encoder.onnx", timed=True)
    spec = ModelSpec(str(files.onnx_path), module=files)
    session = open_session(open_backend("torch", torch.get_num_threads()), spec)
    assert [step.name for step in session.facts.steps] == ["layers.0", "layers.1", "forward"]
    assert sum(len(step.layers) for step in session.facts.steps) == len(spec.graph().layers)
    assert min(session.profile()) > 0


NOTEBOOK = """
import sys, tierbench
tierbench.inspect("cnv")._repr_html_()
assert "torch" not in sys.modules
import torch
SCALE = 3

class Net(torch.nn.Module):
    def __init__(self, error):
        super().__init__()
        self.fc, self.error = torch.nn.Linear(8, 4), error

    def forward(self, x, unused):
        return {"y": SCALE * self.fc(x) + (0 if torch.jit.is_tracing() else self.error)}

inputs = {"x": torch.zeros(1, 8), "unused": torch.ones(1)}
results = tierbench.network(
    Net(0), Net(1), example_inputs=inputs, backends=["torch"], batches=[2], threads=[1], budget_seconds=0.05
)
print(*(f"{each.name} {each.batch} {each.status}" for each in results.records), sep=", ")
"""


def test_a_class_of_the_main_script_runs_and_a_wrong_output_is_caught():
    done = subprocess.run([sys.executable, "-c", NOTEBOOK], capture_output=True, text=True, timeout=180)
    assert done.stdout == "Net 2 ok, Net-2 2 inexact\n", done.stderr


def test_predictions_and_diagnoses_name_the_modules():
    module, given = Towers(), (torch.randn(2, 8), torch.randn(2, 8))
    device = tierbench.devices()[0].name
    [prediction] = tierbench.predict((module, "int8"), example_inputs=given, device=device).predictions
    assert (prediction.model, prediction.retyped) == ("Towers", "int8")
    assert "towers.a.fc" in to_json(tierbench.diagnose(model=module, example_inputs=given, device="all"))


@pytest.mark.parametrize(
    ("module", "shape", "batch"),
    [
        (nn.TransformerEncoderLayer(32, 4, 64), (50, 2, 32), 2),
        (nn.TransformerEncoderLayer(32, 4, 64), (50, 32), 1),
        (nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), (50, 2, 32), 50),
        (nn.Conv1d(32, 32, 3), (32, 128), 1),
        (nn.GRU(8, 4), (5, 8), 1),
        (nn.LSTM(8, 4, proj_size=2), (5, 3, 8), 3),
    ],
)
def test_the_batch_is_the_axis_that_no_layer_mixes(module, shape, batch):
    [found] = tierbench.predict(module, example_inputs=torch.randn(shape), device="l4").predictions
    assert found.batch == batch


@pytest.mark.parametrize("given", [1, 2])
def test_another_batch_repeats_a_sequence_and_does_not_lengthen_it(given):
    module = nn.TransformerEncoderLayer(32, 4, 64)
    found = tierbench.inspect(module, example_inputs=torch.randn(50, given, 32), batch=6)
    assert found.inputs == {"src": [50, 6, 32]}
    assert found.macs == 6 * 50 * (found.weights + 2 * 50 * 32)


def exported(module, example, folder):
    from tierbench.models.pytorch.files import export_module

    return export_module(module, example, folder / "module.onnx", timed=False).onnx_path


def assert_same_outputs(module, example, path):
    import onnxruntime

    from tierbench.models.pytorch.calls import tensors_in

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    outputs = session.run(None, {session.get_inputs()[0].name: example.numpy()})
    torch.testing.assert_close(list(map(torch.tensor, outputs)), list(tensors_in(module.eval()(example))))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("settings", "weights"),
    [({"batch_first": True}, 3328), ({"num_layers": 2, "bidirectional": True, "bias": False}, 4 * 3328)],
)
def test_an_lstm_with_a_projection_counts_and_computes_as_it_does_in_pytorch(settings, weights, tmp_path):
    module, tokens = nn.LSTM(16, 32, proj_size=8, **settings), torch.randn(1, 10, 16)
    found = tierbench.inspect(path := exported(module, tokens, tmp_path))
    assert (found.macs, found.weights, found.uncounted) == (10 * weights, weights, [])
    assert_same_outputs(module, tokens, path)


def test_an_export_whose_shapes_contradict_each_other_is_refused():
    class Widen(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return torch.linalg.svdvals(x)

        @staticmethod
        def symbolic(graph, x):
            return graph.op("MatMul", x, graph.op("Constant", value_t=torch.ones(3, 3)))

    with pytest.raises(InputError, match="cannot be exported"):
        tierbench.inspect(Function(Widen.apply), example_inputs=torch.ones(8, 8))


def twice(*modules):
    return nn.Sequential(*modules, *modules)


def tied():
    module = nn.Sequential(nn.Embedding(1000, 64), nn.Linear(64, 1000, bias=False))
    module[1].weight = module[0].weight
    return module


def equal_but_distinct():
    return nn.Sequential(linear := nn.Linear(100, 100), copy.deepcopy(linear))


@pytest.mark.parametrize(
    ("module", "example", "weights"),
    [
        (twice(nn.Linear(100, 100)), torch.randn(1, 20, 100), 10_000),
        (twice(nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32)), torch.randn(1, 32, 5, 5), 9216),
        (tied(), torch.zeros(1, 1, dtype=torch.long), 64_000),
        (equal_but_distinct(), torch.randn(1, 20, 100), 20_000),
    ],
)
def test_weights_that_are_used_twice_count_and_take_memory_once(module, example, weights, tmp_path):
    path = exported(module, example, tmp_path)
    assert tierbench.inspect(path).weights == weights
    [found] = tierbench.predict(path, device="l4").predictions
    assert 4 * weights < found.footprint_bytes < 4 * weights + 17_000
    assert_same_outputs(module, example, path)


class Experts(nn.Module):
    """Each token goes to 2 of 8 experts."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(64, 8)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64)) for _ in range(8)
        )

    def forward(self, x):
        shares, chosen = self.router(x).softmax(-1).topk(2)
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            tokens, rank = torch.where(chosen == number)
            y[tokens] += expert(x[tokens]) * shares[tokens, rank, None]
        return y


def test_one_run_settles_the_tokens_of_each_expert():
    torch.manual_seed(0)
    module, x = Experts(), torch.randn(64, 64)
    counts = tierbench.inspect(module, example_inputs=x)
    assert (counts.macs, counts.uncounted) == (2_129_920, [])
    first = next(layer for layer in counts.layers if layer.name == "experts.0.0")
    assert first.macs == (module.router(x).topk(2).indices == 0).sum() * 64 * 128
    results = tierbench.network(module, example_inputs=x, backends=["onnxruntime", "torch"], **QUICK)
    assert [(record.status, record.ops) for record in results.records] == [("ok", 2 * 2_129_920)] * 2
