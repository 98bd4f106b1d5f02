"""Reads a Hugging Face config.json. An absent optional field gets transformers' default."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tierbench.errors import InputError
from tierbench.models.decoders.architecture import Architecture, Storage
from tierbench.models.decoders.quantization import with_quantization
from tierbench.reading import open_input, read_json
from tierbench.results.paths import public_parts

DIMS = ("batch", "sequence", "past", "logits", "blocks")  # what --dim can set
_MAX_BLOCKS = 1024
_FILE_NAME = "config.json"
# The files in which ModelOpt, AutoGPTQ and AutoAWQ state a quantization, and the method that each implies.
_SIDECARS = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_MAX_FILE_BYTES = 2**22
_MAX_SIZE = 2**24
_USE_ORIGINAL_ADVICE = "use the config.json that comes with the model"


class _Family(NamedTuple):
    model_class: str
    activation: str
    longest_context: int


_FAMILIES = {
    "llama": _Family("LlamaForCausalLM", "silu", 2048),
    "mistral": _Family("MistralForCausalLM", "silu", 131072),
    "qwen2": _Family("Qwen2ForCausalLM", "silu", 32768),
    "qwen3": _Family("Qwen3ForCausalLM", "silu", 32768),
    "gpt2": _Family("GPT2LMHeadModel", "gelu_tanh", 1024),
    "bitnet": _Family("BitNetForCausalLM", "relu2", 2048),
}
_ACTIVATIONS = {
    **{name: name for name in ("silu", "relu", "relu2", "gelu")},
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "swish": "silu",
}
_DTYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_EXPORT_ADVICE = "export the model to ONNX and give that file"


class _Fields(dict[str, Any]):
    """A config's fields, each checked when it is read. A null counts as absent, except to `get`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        values = read_json(path, "a Hugging Face config.json", _MAX_FILE_BYTES)
        if not isinstance(values, dict):
            raise self.error("this JSON is not a table of fields")
        super().__init__(values)

    def size(self, *spellings: str, default: int | None = None, low: int = 1, high: int = _MAX_SIZE) -> int:
        key = next((key for key in spellings if self.get(key) is not None), None)
        if key is None:
            if default is None:
                raise self.error(f"{spellings[0]!r} is missing")
            return default
        value = self[key]
        if type(value) not in (int, float) or not low <= value <= high or value != int(value):
            raise self.invalid(key, f"a whole number from {low} to {high:,}")
        return int(value)

    def flag(self, key: str, default: bool = False) -> bool:
        if self.get(key) not in (None, True, False):
            raise self.invalid(key, "true or false")
        return default if self.get(key) is None else bool(self.get(key))

    def string(self, *spellings: str) -> str | None:
        key = next((key for key in spellings if self.get(key) is not None), None)
        if key and not isinstance(self.get(key), str):
            raise self.invalid(key, "text")
        return self.get(key) if key else None

    def strings(self, key: str) -> list[str]:
        found = self.get(key) or []
        if not isinstance(found, list) or not all(isinstance(each, str) for each in found):
            raise self.invalid(key, "a list of names")
        return found

    def invalid(self, key: str, wanted: str) -> InputError:
        return self.error(f"{key!r} must be {wanted}, not {json.dumps(self.get(key)):.60}")

    def error(self, cause: str, fix: str = _USE_ORIGINAL_ADVICE) -> InputError:
        return InputError(f"{self.path}: {cause}; {fix}")


def is_config(model: str | Path) -> bool:
    """Whether a path stands for a config: a JSON file, or a folder that holds a config.json."""
    # This uses os.path because pathlib raises on a name that is too long.
    in_folder = bool(os.fspath(model)) and os.path.isfile(Path(model, _FILE_NAME))  # noqa: PTH113
    return in_folder or (Path(model).suffix.lower() == ".json" and not _is_onnx_file(Path(model)))


def config_path(model: str | Path) -> Path:
    return Path(model, _FILE_NAME) if os.path.isdir(model) else Path(model)  # noqa: PTH112


def read_architecture(model: str | Path) -> Architecture:
    """Reads a config. Raises InputError if it is invalid or its architecture is not supported."""
    fields = _Fields(config_path(model))
    family = _family(fields)
    hidden = fields.size("hidden_size", "n_embd")
    heads, kv_heads, head_size = _heads(fields, family, hidden)
    context_keys = ("max_position_embeddings", "n_positions")
    longest_context = fields.size(*context_keys, default=_FAMILIES[family].longest_context, high=2**30)
    dtype = _DTYPES.get((fields.string("dtype", "torch_dtype") or "").removeprefix("torch."))
    notes: tuple[str, ...] = ()
    if not any(map(fields.get, context_keys)):
        notes += (f"the config gives no longest context, so {family}'s usual {longest_context:,} is assumed",)
    is_gpt2 = family == "gpt2"
    unquantized = Architecture(
        name=_model_name(fields.path),
        family=family,
        hidden=hidden,
        mlp_width=fields.size("n_inner", default=4 * hidden) if is_gpt2 else fields.size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocabulary=fields.size("vocab_size"),
        longest_context=longest_context,
        windows=_windows(fields, family),
        activation=_activation(fields, family),
        tied_embeddings=fields.flag("tie_word_embeddings", default=is_gpt2),
        linears_with_bias=frozenset(_linears_with_bias(fields, family)),
        dtype=dtype,
        storage=Storage.of(dtype or "fp32", dtype),
        notes=notes,
    )
    return with_quantization(unquantized, _quantization_settings(fields, family), fields.path)


def _is_onnx_file(path: Path) -> bool:
    try:
        with open_input(path, "a model", 2**63) as file:
            return file.read(1) == b"\x08"  # the protobuf tag of ir_version, which cannot start JSON
    except InputError:
        return False


def _family(fields: _Fields) -> str:
    """Returns the model's family. Its class overrides `model_type`, which early BitNets give as llama."""
    kind, classes = fields.string("model_type"), fields.strings("architectures")
    if not kind and not classes:
        raise fields.error("it has no 'model_type', so it is not a Hugging Face model's config")
    by_class = {each.model_class.lower(): family for family, each in _FAMILIES.items()}
    family = by_class.get(classes[0].lower()) if classes else kind
    if family not in _FAMILIES or (kind or family) not in _FAMILIES:
        named = " of type ".join(repr(each[:80]) for each in (*classes[:1], kind) if each)
        known = ", ".join(each.model_class for each in _FAMILIES.values())
        raise fields.error(
            f"the architecture {named} is not known; a config can describe only {known}", _EXPORT_ADVICE
        )
    if fields.flag("add_cross_attention"):
        raise fields.error("'add_cross_attention' makes it half of an encoder-decoder model", _EXPORT_ADVICE)
    return family


def _heads(fields: _Fields, family: str, hidden: int) -> tuple[int, int, int]:
    """Returns the number of query heads, the number of KV heads, and the head size."""
    heads = fields.size("num_attention_heads", "n_head")
    has_head_dim = family != "gpt2" and (fields.get("head_dim") is not None or family == "qwen3")
    if hidden % heads and not has_head_dim:
        raise fields.error(f"a hidden size of {hidden} does not divide among {heads} attention heads")
    if family == "gpt2":
        return heads, heads, hidden // heads
    # Except for llama, transformers' default is just one model's count, so the field is required.
    has_default = family == "llama" or "num_key_value_heads" in fields
    kv_heads = fields.size("num_key_value_heads", default=heads if has_default else None)
    if heads % kv_heads:
        raise fields.error(f"{heads} attention heads do not divide among {kv_heads} 'num_key_value_heads'")
    head_size = fields.size("head_dim", default=128 if family == "qwen3" else hidden // heads, high=2**16)
    if head_size % 2:
        raise fields.error(f"rotary positions need heads of an even size, not {head_size}")
    if family == "bitnet" and heads * head_size != hidden:
        raise fields.invalid("head_dim", "the hidden size over the number of heads")
    return heads, kv_heads, head_size


def _windows(fields: _Fields, family: str) -> tuple[int | None, ...]:
    blocks = fields.size("num_hidden_layers", "n_layer", high=_MAX_BLOCKS)
    is_sliding = family == "mistral" or (family.startswith("qwen") and fields.flag("use_sliding_window"))
    if not is_sliding or fields.get("sliding_window", 4096) is None:
        return (None,) * blocks
    window = fields.size("sliding_window", default=4096, high=2**30)
    if kinds := fields.strings("layer_types"):
        if len(kinds) != blocks or not set(kinds) <= {"full_attention", "sliding_attention"}:
            raise fields.invalid("layer_types", f"{blocks} of full_attention or sliding_attention")
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    first_sliding = 0 if family == "mistral" else fields.size("max_window_layers", default=28, low=0)
    return tuple(window if block >= first_sliding else None for block in range(blocks))


def _activation(fields: _Fields, family: str) -> str:
    key = "activation_function" if family == "gpt2" else "hidden_act"
    name = fields.string(key)
    if name is not None and name not in _ACTIVATIONS:
        raise fields.error(f"its {key} {name[:80]!r} is none of {', '.join(_ACTIVATIONS)}", _EXPORT_ADVICE)
    return _FAMILIES[family].activation if name is None else _ACTIVATIONS[name]


def _linears_with_bias(fields: _Fields, family: str) -> list[str]:
    if family == "gpt2":
        return ["qkv", "output", "up", "down"]
    if family == "qwen2":
        return ["query", "key", "value"]
    attention = family != "mistral" and fields.flag("attention_bias")
    mlp = family == "llama" and fields.flag("mlp_bias")
    return ["query", "key", "value", "output"] * attention + ["gate", "up", "down"] * mlp


def _quantization_settings(fields: _Fields, family: str) -> Mapping[str, Any]:
    """Returns the checkpoint's quantization settings, from the config or from a file beside it."""
    if family == "bitnet":
        return {"quant_method": "bitnet"}
    for key in ("quantization", "quantization_config", "compression_config"):
        if settings := fields.get(key):
            if not isinstance(settings, dict):
                raise fields.invalid(key, "a table of fields")
            return {"quant_method": "mlx", **settings} if key == "quantization" else settings
    for name, method in _SIDECARS.items():
        path = fields.path.with_name(name)
        if fields.path.name.lower() == _FILE_NAME and path.is_file():
            sidecar = read_json(path, "a checkpoint's quantization settings", _MAX_FILE_BYTES)
            settings = sidecar.get("quantization", sidecar) if isinstance(sidecar, dict) else None
            if not isinstance(settings, dict):
                raise InputError(f"{path}: this JSON is not a table of fields; use the model's own file")
            return {"quant_method": method, **settings}
    return {}


def _model_name(path: Path) -> str:
    """Names a model after its folder, or after its repository if it is in the Hugging Face cache."""
    if path.name.lower() != _FILE_NAME:
        return path.stem
    folder = path.absolute().parent.resolve()
    if folder.parent.name == "snapshots" and "--" in folder.parent.parent.name:
        return folder.parent.parent.name.rpartition("--")[2]
    return public_parts(folder)[-1] if folder.name else path.stem
