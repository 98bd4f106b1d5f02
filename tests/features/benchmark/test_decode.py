"""A language model's decode rate from `kernels`, on an invented card whose times come from a formula."""

import csv
import io

import pytest

import fake_accelerator
import tierbench
from decoder_configs import LLAMA, LLAMA_70B, saved
from fake_accelerator import BYTES_PER_SECOND, LAUNCH_SECONDS, ROOFS
from fake_nvml import FakeNvml
from tierbench.errors import InputError
from tierbench.features.benchmark.command import kernel_problems
from tierbench.features.predict.language import decode_passes, phase_problems
from tierbench.features.report.command import render_page
from tierbench.results import read_results
from tierbench_kernels.precision import BLOCK_PRECISIONS
from views import print_document

HIDDEN, WIDE, KEYS, WORDS, BLOCKS = 256, 512, 64, 100, 3
SIZES = {"hidden_size": HIDDEN, "intermediate_size": WIDE, "num_attention_heads": 8, "vocab_size": WORDS}
WEIGHTS = BLOCKS * HIDDEN * (2 * HIDDEN + 2 * KEYS + 3 * WIDE) + WORDS * HIDDEN
BRIEF = {"backends": ["blockcard"], "budget_seconds": 0.01}


@pytest.fixture(autouse=True)
def _card(tmp_path, monkeypatch):
    FakeNvml(monkeypatch, lacking=["TotalEnergyConsumption", "PowerUsage"])
    (tmp_path / "blockcard.py").write_text("from fake_accelerator import BlockCard as create\n")
    fake_accelerator.install(tmp_path, monkeypatch, "blockcard = blockcard\n")


@pytest.fixture
def config(tmp_path):
    return lambda **changes: saved(tmp_path / "tiny", LLAMA | SIZES | changes)


def test_the_rate_counts_every_block_and_the_head_and_says_what_it_leaves_out(config, tmp_path, capsys):
    output = tmp_path / "saved.json"
    found = tierbench.kernels(config(), precisions=["q4_k"], batches=[1, 2], output=output, **BRIEF)
    assert {(each.status, each.cache, each.precision) for each in found.records} == {("ok", "cold", "q4_k")}
    assert [roof.name for roof in found.roofs if roof.kind == "compute"] == ["int4-int8"]
    for decode, batch in zip(found.decodes, [1, 2], strict=True):
        seconds = (7 * BLOCKS + 1) * LAUNCH_SECONDS + 4 * batch * WEIGHTS / ROOFS["int8"]
        assert decode.tokens_per_second == pytest.approx(batch / seconds, rel=0.02)
        assert decode.weight_bytes == WEIGHTS * 4.5 / 8
    least = WEIGHTS * 4.5 / 8 / BYTES_PER_SECOND["DRAM"]
    assert found.decodes[0].bound_tokens_per_second == pytest.approx(1 / least, rel=0.1)
    assert read_results(output).decodes == found.decodes
    rows = csv.DictReader(io.StringIO(tierbench.export(output, table="decodes")))
    assert [float(row["tokens_per_second"]) for row in rows] == [
        each.tokens_per_second for each in found.decodes
    ]
    print_document(found)
    for text in (" ".join(capsys.readouterr().out.split()), render_page([found])):
        assert "tokens/s" in text and "It leaves out attention and the KV cache" in text


def test_a_plain_precision_gets_a_rate_and_a_backend_without_the_format_gets_none(config):
    found = tierbench.kernels(
        config(), backends=["card"], precisions=["ternary-int8", "q4_0"], contexts=[2], budget_seconds=0.01
    )
    (decode,) = found.decodes
    assert (decode.precision, decode.notes) == ("ternary-int8", ["its output head is int8"])
    assert sum(each.calls for each in decode.kernels) == 7 * BLOCKS + 1
    assert {each.reason for each in found.records if each.precision == "q4_0"} == {"no q4_0 gemm kernel"}


def test_warm_weights_give_no_rate(config):
    assert not tierbench.kernels(config(), precisions=["q4_0"], caches=["warm"], **BRIEF).decodes


def test_a_model_that_does_not_fit_gets_no_rate(config):
    (decode,) = tierbench.kernels(config(num_hidden_layers=200), precisions=["q4_0"], **BRIEF).decodes
    assert decode.tokens_per_second is decode.bound_tokens_per_second is None
    assert "do not fit" in decode.notes[0]


def test_rows_that_are_no_whole_blocks_fall_back_and_say_so(config):
    (work,) = decode_passes(config(hidden_size=576, intermediate_size=520, head_dim=32), ["q4_k"], [])
    assert {(each.k, each.precision) for each in work.calls} == {(576, "q4_0"), (256, "q4_k"), (520, "fp16")}
    assert work.notes == (
        "q4_k's blocks do not divide the rows of query, key, value, gate, up, logits, which are q4_0",
        "q4_k's blocks do not divide the rows of down, which are fp16",
    )


@pytest.mark.parametrize(
    ("precision", "head", "phases"),
    [("tq2_0", "q8_0", {"decode"}), ("fp8", "fp16", {"decode", "prefill of 8"})],
)
def test_formats_without_networks_time_the_weight_products(config, precision, head, phases):
    problems = {each.name: each.problem for each in phase_problems(config(), [precision], [], [8])}
    assert {name.partition(":")[0] for name in problems} == phases
    assert (problems["decode: up"].precision, problems["decode: logits"].precision) == (precision, head)


def test_predict_counts_the_bytes_that_the_kernels_read(tmp_path):
    path = saved(tmp_path / "large", LLAMA_70B)
    for precision in BLOCK_PRECISIONS:
        (work,) = decode_passes(path, [precision], [])
        (found,) = tierbench.predict(
            path, device="h100-sxm", precisions=[precision], contexts=[1]
        ).generations
        read_bytes = sum(calls * problem.weight_bytes for problem, calls in work.calls.items())
        assert found.decode.parts[0].moved_bytes == read_bytes


def test_the_default_sweep_keeps_the_shapes_that_a_format_can_hold():
    names = {each.name for each in kernel_problems(False, (), (), (), ["q4_k"], ())}
    assert "gemv-4096" in names and not {"square-64", "conv-stem"} & names


def test_what_a_format_cannot_run_is_refused_with_the_reason():
    with pytest.raises(InputError, match="q4_k needs K to be a multiple of 256, not 100"):
        tierbench.kernels(gemms=["1x64x100"], precisions=["q4_k"], **BRIEF)
    with pytest.raises(InputError, match="q4_k is only for a language model's config"):
        tierbench.network("resnet18", precisions=["q4_k"], **BRIEF)
