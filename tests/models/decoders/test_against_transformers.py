"""A config's counts and results, against the model that transformers builds from the same file."""

import importlib

import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper

from decoder_configs import LLAMA_70B, SMALL, saved
from saved_specs import model_with_values
from tierbench.models.decoders import read_architecture
from tierbench.models.spec import ModelSpec, load_model

BATCH, PROMPT = 2, 9  # longer than the sliding windows


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def torch(transformers):
    return importlib.import_module("torch")


def built(transformers, path):
    config = transformers.AutoConfig.from_pretrained(path.parent)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def counted(torch, model, tokens, cache=None, logits=1):
    """The MACs of a pass, and its result. Rotary angles, an outer product, are elementwise to tierbench."""
    counter = importlib.import_module("torch.utils.flop_counter").FlopCounterMode(display=False)
    with torch.no_grad(), counter:
        result = model(tokens, cache=cache, use_cache=True, logits_to_keep=logits)
    by_module = counter.get_flop_counts()
    angles = sum(sum(flops.values()) for name, flops in by_module.items() if name.endswith("rotary_emb"))
    return (counter.get_total_flops() - angles) // 2, result


@pytest.mark.parametrize("name", SMALL)
def test_weights_macs_and_cache_equal_the_real_models(name, tmp_path, torch, transformers):
    path = saved(tmp_path, SMALL[name])
    model = built(transformers, path)
    products = [m for m in model.modules() if type(m).__name__ in ("Linear", "Conv1D")]
    architecture = read_architecture(path)
    assert architecture.converted("fp32").weight_bytes == sum(each.nbytes for each in model.parameters())

    past, cache = 0, None
    for sequence, logits in ((PROMPT, 1), (1, 1), (3, 3)):
        macs, result = counted(torch, model, torch.ones(BATCH, sequence, dtype=torch.long), cache, logits)
        graph = load_model(path, dims={"sequence": sequence, "past": past, "logits": logits}, batch=BATCH)
        assert (graph.macs, graph.uncounted) == (macs, ())
        assert graph.weights == sum(each.weight.numel() for each in products)
        assert graph.outputs[0].shape == tuple(result.logits.shape)
        past, cache = past + sequence, result.past_key_values

    # What the next token is joined to is all that transformers holds.
    held_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    token_bytes = architecture.kv_bytes(1, "fp32")
    assert BATCH * (architecture.kv_bytes(past + 1, "fp32") - token_bytes) == held_bytes


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3", "bitnet"])
def test_with_the_same_weights_it_gives_the_same_logits(name, tmp_path, torch, transformers):
    plain = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0, "tie_word_embeddings": False}
    path = saved(tmp_path, SMALL[name] | plain)
    model = built(transformers, path)
    tokens = np.random.default_rng(0).integers(0, 101, (BATCH, PROMPT + 1))

    def run(new, past, caches=()):
        spec = ModelSpec(str(path), dims=(("sequence", new), ("past", past)), batch=BATCH)
        written = model_with_values(spec)
        session = onnxruntime.InferenceSession(written.SerializeToString())
        wanted = session.get_inputs()
        kept = [cache[:, :, -feed.shape[2] :] for feed, cache in zip(wanted[2:], caches, strict=True)]
        given = [tokens[:, past : past + new], np.tile(np.arange(past + new), (BATCH, 1)), *kept]
        return written, session.run(None, {feed.name: x for feed, x in zip(wanted, given, strict=True)})

    written, (first, *caches) = run(PROMPT, 0)
    _, (second, *_) = run(1, PROMPT, caches)

    drawn = [numpy_helper.to_array(each) for each in written.graph.initializer if "/weights" in each.name]

    def take(module, *_):  # both use their weights in the same order
        weights = drawn.pop(0)
        module.weight.data = torch.tensor(weights.T if type(module) is torch.nn.Linear and drawn else weights)

    modules = [module for module in model.modules() if hasattr(module, "weight")]
    if name == "qwen3":  # it norms its queries before it makes its keys
        drawn = _in_qwen3s_order(drawn)
    for module in modules:
        module.register_forward_pre_hook(take)
    with torch.no_grad():
        expected = model(torch.tensor(tokens)).logits.numpy()
    np.testing.assert_allclose(np.concatenate([first, second], axis=1), expected[:, -2:], atol=1e-4)


def _in_qwen3s_order(drawn):
    for start in range(1, len(drawn) - 2, 11):
        norm, query, key, value, query_norm, key_norm = drawn[start : start + 6]
        drawn[start : start + 6] = norm, query, query_norm, key, key_norm, value
    return drawn


def test_seventy_billion_parameters(tmp_path, torch, transformers):
    path = saved(tmp_path, LLAMA_70B)
    with torch.device("meta"):
        parameters = built(transformers, path).num_parameters()
    assert read_architecture(path).converted("fp32").weight_bytes == 4 * parameters
