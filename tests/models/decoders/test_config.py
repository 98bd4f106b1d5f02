import pytest

import tierbench
from decoder_configs import LLAMA, LLAMA_70B, SMALL, saved
from tierbench.errors import InputError
from tierbench.models.decoders import is_config, read_architecture
from tierbench.models.spec import load_model


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_any_usual_encoding_gives_the_same_model(encoding, tmp_path):
    clean = read_architecture(saved(tmp_path, LLAMA))
    assert read_architecture(saved(tmp_path, LLAMA, encoding)) == clean


def test_a_model_is_named_by_its_folder_its_repository_or_its_file(tmp_path):
    assert load_model(saved(tmp_path / "Tiny-1.5", LLAMA).parent).name == "Tiny-1.5"
    cached = saved(tmp_path / "models--someone--Small-7B" / "snapshots" / "0a1b", LLAMA)
    assert load_model(str(cached)).name == "Small-7B"
    assert load_model(cached.rename(tmp_path / "mine.JSON")).name == "mine"
    assert not is_config(tmp_path) and not is_config("x" * 5000)


def test_a_folder_does_not_hide_a_built_in(tmp_path, monkeypatch):
    monkeypatch.chdir(saved(tmp_path / "mlp", LLAMA).parents[1])
    assert not load_model("mlp").weights_only
    assert load_model("./mlp").weights_only


def test_an_output_never_replaces_the_config(tmp_path):
    path = saved(tmp_path, LLAMA)
    with pytest.raises(InputError, match="one of the files to be read"):
        tierbench.predict(tmp_path, device="l4", output=path)


def test_memory_of_llama_70b(tmp_path):
    model = read_architecture(saved(tmp_path, LLAMA_70B))
    assert (model.dtype, model.precision) == ("bf16", "bf16")
    assert model.weight_bytes == 2 * 70_553_706_496
    assert model.kv_bytes(1, "bf16") == 320 * 1024
    assert model.converted("int4-int8").weight_bytes == pytest.approx(70.55e9 / 2, rel=1e-3)


@pytest.mark.parametrize(
    ("fields", "precision"),
    [
        ({}, "fp32"),
        ({"dtype": "float16"}, "fp16"),
        ({"architectures": ["BitnetForCausalLM"]}, "ternary-int8"),
        ({"quantization_config": {"quant_method": "bitnet"}}, "ternary-int8"),
    ],
)
def test_stored_precision(fields, precision, tmp_path):
    model = read_architecture(saved(tmp_path, LLAMA | fields))
    assert model.precision == precision


def test_what_is_assumed_is_said(tmp_path):
    fields = {"max_position_embeddings": None, "quantization_config": {"quant_method": "aqlm"}}
    notes = " ".join(load_model(saved(tmp_path, LLAMA | fields)).notes)
    assert "'aqlm'" in notes and "2,048 is assumed" in notes


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}, "'MixtralForCausalLM' of type"),
        ({"model_type": "qwen3_moe"}, "architecture 'qwen3_moe' is not known"),
        ({"model_type": "bert"}, "'bert'"),
        ({"model_type": "llava", "architectures": ["LlamaForCausalLM"]}, "'llava'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "'LlamaForSequenceClassification'"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "encoder-decoder"),
        ({"model_type": None}, "no 'model_type'"),
        ({"model_type": 7}, "'model_type' must be text"),
        ({"architectures": "Llama"}, "a list of names"),
        ({"hidden_size": None}, "'hidden_size' is missing"),
        *(
            ({"vocab_size": size}, "'vocab_size' must be a whole number")
            for size in (0, -1, 2.5, True, "9", [], 10**30, float("nan"))
        ),
        ({"num_hidden_layers": 10**6}, "from 1 to 1,024"),
        ({"num_attention_heads": 10}, "does not divide"),
        ({"num_key_value_heads": 4}, "do not divide"),
        ({"head_dim": 7}, "even"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({"hidden_act": "xielu"}, "'xielu'"),
        ({"quantization_config": "awq"}, "a table of fields"),
        (SMALL["qwen3"] | {"layer_types": ["linear_attention"] * 3}, "'layer_types' must be"),
    ],
)
def test_refusals_name_the_file_and_the_cause(fields, said, tmp_path):
    with pytest.raises(InputError, match=rf"config\.json: .*{said}"):
        load_model(saved(tmp_path, LLAMA | fields))


@pytest.mark.parametrize(
    ("text", "said"),
    [("", "empty"), ("{", "not valid JSON"), ("[]", "not a table"), ("[" * 10**5, "levels of nesting")],
    ids=range(4),
)
def test_a_file_that_is_no_config(text, said, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(InputError, match=said):
        load_model(tmp_path)
