"""A config.json in `predict`, `diagnose` and `kernels`, on invented devices."""

import json

import pytest

import tierbench
from fake_results import profile
from tierbench.errors import InputError
from tierbench.features.predict import language
from tierbench.features.predict.language import phase_models, phase_problems
from tierbench.features.predict.view import memory_table, speed_table
from tierbench.features.report.command import read_document
from tierbench.results.costs import KernelCapabilities
from tierbench.roofline import language as estimates
from views import print_document

HIDDEN, WIDE, BLOCKS, WORDS, KEYS = 256, 512, 6, 1000, 64
BLOCK_WEIGHTS = BLOCKS * HIDDEN * (2 * HIDDEN + 2 * KEYS + 3 * WIDE)
READ_WEIGHTS = BLOCK_WEIGHTS + WORDS * HIDDEN
PARAMETERS = READ_WEIGHTS + WORDS * HIDDEN + (2 * BLOCKS + 1) * HIDDEN
KV_VALUES = BLOCKS * 2 * KEYS  # of one token


@pytest.fixture
def config(tmp_path):
    def config(**changes):
        fields = {
            "model_type": "llama",
            "hidden_size": HIDDEN,
            "intermediate_size": WIDE,
            "num_hidden_layers": BLOCKS,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "vocab_size": WORDS,
            "max_position_embeddings": 4096,
            "torch_dtype": "float16",
        }
        (path := tmp_path / "config.json").write_text(json.dumps(fields | changes))
        return path

    return config


@pytest.fixture
def card(tmp_path):
    def card(memory='memory = "8 MB"'):
        (path := tmp_path / "card.toml").write_text(
            f'bandwidth = "10 GB/s"\n{memory}\n[peak]\nfp16 = "1 TOP/s"\nint8 = "2 TOP/s"\n'
        )
        return path

    return card


def generated(model, device, context, **keywords):
    (found,) = tierbench.predict(model, device=device, contexts=[context], **keywords).generations
    return found


def test_decode_reads_the_weights_once_and_each_sequences_cache(config, card):
    found = generated(config(), card(), 1000, batches=[4])
    seconds = 2 * (READ_WEIGHTS + 4 * 1000 * KV_VALUES) / 10e9
    assert found.decode.bound_seconds == pytest.approx(seconds)
    assert found.decode.bound_tokens_per_second == pytest.approx(4 / seconds)
    assert (found.decode.bound_basis, found.decode.estimate_seconds) == ("datasheet", None)


@pytest.mark.parametrize("window", [None, 300])
def test_prefill_multiplies_only_the_keys_in_sight(config, card, window):
    found = generated(config(model_type="mistral", sliding_window=window), card(), 1000)
    pairs = sum(min(seen, window or seen) for seen in range(1, 1001))
    macs = 1000 * BLOCK_WEIGHTS + WORDS * HIDDEN + BLOCKS * 2 * pairs * HIDDEN
    assert found.prefill.bound_seconds == pytest.approx(2 * macs / 1e12)
    assert found.prefill.limit == "compute"


def test_the_longest_context_that_fits_is_the_last(config, card):
    longest = (8_000_000 - 2 * PARAMETERS) // (2 * KV_VALUES)
    found = tierbench.predict(config(), device=card(), contexts=[longest, longest + 1]).generations
    assert [(each.memory.fits, each.memory.longest_context) for each in found] == [
        (True, longest),
        (False, longest),
    ]
    unknown = generated(config(), card(memory=""), 8).memory
    assert (unknown.device_bytes, unknown.fits, unknown.longest_context) == (None, None, None)


def test_a_profiles_memory_counts_for_any_network():
    small = profile()
    small = small.model_copy(update={"host": small.host.model_copy(update={"memory_bytes": 1000})})
    (found,) = tierbench.predict("mlp", device=small).predictions
    assert (found.memory_bytes, found.fits_memory) == (1000, False)
    assert any("of memory" in warning for warning in found.warnings)


def test_a_few_blocks_stand_for_all(config, monkeypatch):
    path, device = config(hidden_size=2048, intermediate_size=8192), profile()
    (whole,) = tierbench.predict(path, device=device, dims={"sequence": 1, "past": 63}).predictions
    monkeypatch.setattr(estimates, "_blocks_to_estimate", lambda *_: 2)
    found = generated(path, device, 64)
    assert found.precision == "fp32" and "has no fp16" in found.notes[-1]
    assert found.decode.estimate_seconds == pytest.approx(whole.estimate_seconds, rel=0.02)
    for listed in (found.decode.parts, found.decode.layers):
        assert sum(each.estimate_seconds for each in listed) == pytest.approx(found.decode.estimate_seconds)


def test_attention_alone_is_no_estimate(config):
    found = generated(config(), profile(), 4096, precisions=["int8"])
    assert (found.status, found.prefill.estimate_seconds) == ("unsupported", None)
    assert "calibrate --precision int8" in found.reason


def test_diagnose_tells_the_weights_from_the_cache(config, card):
    short, long = tierbench.diagnose(config(), device=card(""), contexts=[16, 4096], batches=[8]).generations
    assert (short.decode.limit, long.decode.limit, long.prefill.limit) == ("weights", "KV cache", "compute")
    gains = {each.change: each.speedup for each in long.decode_remedies}
    assert (gains["bandwidth"], gains["compute"]) == pytest.approx((2, 1))
    assert short.decode_remedies[0].change == "batch"
    (tight,) = tierbench.diagnose(config(), device=card(), contexts=[256]).generations
    assert "batch" not in {each.change for each in tight.decode_remedies}


def test_a_context_past_the_longest_is_said(config, card):
    assert "at most 4,096 tokens" in generated(config(), card(), 4097).warnings[0]
    assert not generated(config(), card(), 4096).warnings
    path = config(model_type="gpt2", max_position_embeddings=1024, num_key_value_heads=None)
    assert generated(path, "l4", 1025).status == "unsupported"
    assert [each.context for each in tierbench.predict(path, device="l4").generations] == [128, 1024]


def test_a_context_without_positions_neither_fits_nor_sizes_the_cache(config):
    path = config(model_type="gpt2", max_position_embeddings=1024, num_key_value_heads=None)
    cases = tierbench.predict(path, device="l4", contexts=[512, 4096]).generations
    assert [row[-1] for row in speed_table(cases).rows] == ["yes", "-"]
    assert "512" in memory_table(cases).rows[0]


def test_a_context_needs_a_config_with_free_axes(config):
    for model, keywords in (("mlp", {}), (config(), {"dims": {"past": 3}}), (config(), {"contexts": [0]})):
        with pytest.raises(InputError, match="--context"):
            tierbench.predict(model, device="l4", **{"contexts": [8]} | keywords)


def test_only_this_machines_memory_limits_the_size_of_a_measured_model(config, monkeypatch):
    monkeypatch.setattr(language, "free_bytes", lambda host: 8 * 10**9)
    assert len(list(phase_models(config(vocab_size=2**21), [], [], []))) == 2  # 4.3 GB
    with pytest.raises(InputError, match="give --device"):  # a tied table is stored twice, in 8.6 GB
        tierbench.diagnose(config(vocab_size=2**22, tie_word_embeddings=True))


def test_kernels_get_one_blocks_shapes_in_both_phases(config):
    problems = {each.name: each.problem for each in phase_problems(config(), ["int8"], [], [32])}
    shapes = {name: (each.m, each.n, each.k, each.precision) for name, each in problems.items()}
    assert shapes["decode at 32: up"] == (1, WIDE, HIDDEN, "int8")
    assert shapes["prefill of 32: down"] == (32, HIDDEN, WIDE, "int8")
    assert shapes["decode at 32: logits"] == (1, WORDS, HIDDEN, "int8")


def test_a_shape_too_large_for_memory_is_skipped_and_the_rest_are_timed(config):
    path = config(vocab_size=2**24, hidden_size=2**14, head_dim=2, intermediate_size=8)
    found = tierbench.kernels(path, backends=["native"], contexts=[2], threads=[1], budget_seconds=0.03)
    (skipped,) = [each for each in found.records if each.status != "ok"]
    assert skipped.name == "decode at 2: logits" and "too large for memory" in skipped.reason
    assert {each.cache for each in found.records if each.name.endswith("down")} == {"cold"}


def test_it_is_printed_saved_drawn_and_exported(config, card, tmp_path, capsys):
    saved = tmp_path / "saved.json"
    found = tierbench.diagnose(config(), device=card(), contexts=[16, 2048], output=saved)
    assert read_document(saved) == found
    print_document(found)
    assert "do not fit in 8.00 MB" in " ".join(capsys.readouterr().out.split())
    page = tierbench.report(saved, output=tmp_path / "page.html").read_text()
    assert "Time to first token" in page and "Its bottleneck is compute" in page
    tierbench.export(saved, output=tmp_path / "rows.csv")
    assert len((tmp_path / "rows.csv").read_text().splitlines()) == 3


def test_identical_blocks_are_listed_once(config, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    print_document(tierbench.inspect(config()))
    printed = capsys.readouterr().out
    assert printed.count("mlp/up") == 1 and f"block*/mlp/up (x{BLOCKS})" in printed


def profile_of(*backends):
    """Each backend is a name, a precision, and how many times as long as `profile`'s it takes."""
    (model,), models = profile().cost_models, []
    for backend, precision, slowdown in backends:
        classes = [
            each.model_copy(
                update={
                    "precision": precision,
                    "seconds_per": {name: slowdown * cost for name, cost in each.seconds_per.items()},
                }
            )
            for each in model.classes
        ]
        fields = {"backend": backend, "precision": precision, "classes": classes, "run_seconds": 0}
        fields["ops_per_second"] = {"fp32": 1e11, "int8": 4e11}
        if backend == "native":
            fields["capabilities"] = KernelCapabilities(precisions={"gemm": ["fp32"]})
        models.append(model.model_copy(update=fields))
    return profile(cost_models=models)


def test_a_backend_that_refuses_the_model_displaces_no_estimate(config, monkeypatch):
    def refuse(*_):
        raise NotImplementedError("no kernel")

    monkeypatch.setattr("tierbench.plan.steps.lower", refuse)
    device = profile_of(("native", "fp32", 1), ("onnxruntime", "fp32", 50))
    refused, priced = tierbench.predict(config(), device=device, contexts=[64]).generations
    assert (refused.backend, refused.decode.estimate_seconds) == ("native", None)
    diagnosed = tierbench.diagnose(config(), device=device, contexts=[64]).generations
    assert [each.backend for each in diagnosed] == ["onnxruntime"]
    limit = priced.prefill.estimate_seconds / 2
    found = tierbench.compare(device, models=[config()], contexts=[64], max_latency_seconds=limit)
    assert refused.prefill.bound_seconds < limit and "no device qualifies" in found.conclusion[0]


def test_a_predicted_gain_of_a_precision_is_over_the_fastest_backend(config):
    def gains(*more):
        device = profile_of(("onnxruntime", "fp32", 40), ("onnxruntime", "int8", 10), *more)
        keywords = {"device": device, "backends": ["onnxruntime"], "precisions": ["fp32"]}
        (decoder,) = tierbench.diagnose(config(num_hidden_layers=1), contexts=[64], **keywords).generations
        (network,) = tierbench.diagnose("mlp", **keywords).diagnoses
        return [each.speedup for each in (*decoder.decode_remedies, *network.remedies) if each.to == "int8"]

    alone = gains()
    assert len(alone) == 2
    assert gains(("openvino", "fp32", 20)) == pytest.approx([each / 2 for each in alone], rel=0.02)
