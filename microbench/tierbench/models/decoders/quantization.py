"""Reads how a quantized checkpoint stores each of its matrices, from the settings that its tool wrote.

The settings are turned into a list of rules, each of which gives a format to some modules. The first rule
that matches a module wins. A module that matches none stays in floats, as the embeddings and the output head
usually do.
"""

import fnmatch
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from tierbench.errors import InputError
from tierbench.models.decoders.architecture import Architecture, Storage, half_type
from tierbench_kernels.precision import ELEMENTS, FLOATS, FORMATS, Precision, Scales

Settings: TypeAlias = Mapping[str, Any]

_HEAD, _EMBEDDINGS = "lm_head", "model.embed_tokens"
_BLOCK_MODULES = ("layers", "h")  # every module of a transformer block has one of these in its dotted name
_MODULES = {
    **{name: f"model.layers.{{}}.self_attn.{name[0]}_proj" for name in ("query", "key", "value", "output")},
    **{name: f"model.layers.{{}}.mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_GPT2_MODULES = {
    "qkv": "transformer.h.{}.attn.c_attn",
    "output": "transformer.h.{}.attn.c_proj",
    "up": "transformer.h.{}.mlp.c_fc",
    "down": "transformer.h.{}.mlp.c_proj",
}
_SKIP_LISTS = (
    "modules_to_not_convert",
    "ignore",
    "ignored_layers",
    "exclude_modules",
    "llm_int8_skip_modules",
)
# The limit on `*`, `+` and `{` in a regular expression. With more, or a repeated group, matching may hang.
_MAX_REPEATS = 5
_ROW_SCALES = Scales(ELEMENTS["fp32"], block=None)
_BLOCK_FLOATS = {"nvfp4": "nvfp4", "mxfp4": "mxfp4-fp4", "mxfp8": "mxfp8"}


class _UnknownFormatError(Exception):
    """The settings are for a format that is not in FORMATS."""


class _Rule(NamedTuple):
    modules: Iterable[str]  # names, parts of names, globs, or regular expressions after "re:"
    stored: Precision | None  # None leaves them in floats


def with_quantization(model: Architecture, settings: Settings, path: Path) -> Architecture:
    """Returns the model with the storage that `settings` describe. Raises InputError if they are invalid."""
    if not settings:
        return model
    try:
        return replace(model, storage=_storage(model, settings))
    except _UnknownFormatError as error:
        reason = f"its quantization, {str(error)[:40]!r}, is not known; choose the nearest with --precision"
        return replace(model, storage=replace(model.storage, unknown=reason), notes=(*model.notes, reason))
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise InputError(
            f"{path}: its quantization settings are malformed: {cause[:120]}; use the model's own files"
        ) from None


def _storage(model: Architecture, settings: Settings) -> Storage:
    floats = FORMATS[model.dtype or "fp16"]
    skipped = [name for key in _SKIP_LISTS for name in settings.get(key) or ()]
    rules = [(_matcher(rule.modules), rule.stored) for rule in (_Rule(skipped, None), *_rules(settings))]

    def format_of(module: str) -> Precision:
        stored = next((stored for matches, stored in rules if matches(module)), None) or floats
        return stored.with_activations(half_type(model.dtype)) if stored.weight_only else stored

    modules = _GPT2_MODULES if model.family == "gpt2" else _MODULES
    formats = {
        (block, name): format_of(module.format(block))
        for block in range(model.blocks)
        for name, module in modules.items()
    }
    sizes = {name: linear.features * linear.width for name, linear in model.linears.items()}
    weight_counts: Counter[Precision] = Counter()
    for (_, name), stored in formats.items():
        weight_counts[stored] += 0 if stored.name in FLOATS else sizes[name]
    main = max(weight_counts, key=weight_counts.__getitem__)
    embeddings = format_of(_EMBEDDINGS)
    return Storage(
        main=main,
        head=embeddings if model.tied_embeddings else format_of(_HEAD),
        embeddings=embeddings,
        floats=floats.name,
        kv_cache=_kv_cache_type(settings),
        exceptions={place: stored for place, stored in formats.items() if stored != main},
    )


def _matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    literals, expressions = set(), []
    for pattern in patterns:
        if pattern.startswith("re:"):
            if len(re.findall(r"[*+{]", pattern)) > _MAX_REPEATS or re.search(r"\)[*+{]", pattern):
                raise ValueError(f"the pattern {pattern[:60]!r} has too many repeats")
            expressions.append(re.compile(pattern.removeprefix("re:")))
        elif "*" in pattern:
            expressions += [re.compile(fnmatch.translate(each)) for each in (pattern, f"{pattern}.*")]
        else:
            literals.add(pattern.strip("."))

    def matches(module: str) -> bool:
        parts = module.split(".")
        runs = (".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end))
        return not literals.isdisjoint(runs) or any(each.match(module) for each in expressions)

    return matches


def _rules(settings: Settings) -> list[_Rule]:
    method = str(settings.get("quant_method") or "").lower()
    if layers := settings.get("quantized_layers"):
        return _rules_by_format(
            {name: _modelopt_format(own["quant_algo"], own) for name, own in layers.items()}
        )
    if settings.get("config_groups"):
        return _compressed_tensors_rules(settings)
    if method == "compressed-tensors" and not settings.get("sparsity_config"):
        return []  # only the KV cache is quantized
    if method == "mlx" or (not method and {"bits", "group_size"} <= settings.keys()):
        return _mlx_rules(settings)
    modules = (*_BLOCK_MODULES, _HEAD) if settings.get("lm_head") else _BLOCK_MODULES
    return [*_gptq_overrides(method, settings), _Rule(modules, _single_format(method, settings))]


def _gptq_overrides(method: str, settings: Settings) -> list[_Rule]:
    """Returns the rules for GPTQModel's `dynamic` setting, whose keys are regular expressions.

    Modules that match a key starting with "-:" stay in floats. Any other key overrides the settings of the
    modules that it matches.
    """
    overrides = settings.get("dynamic") if method == "gptq" else None
    return [
        _Rule([f"re:{pattern.removeprefix('-:')}"], None)
        if pattern.startswith("-:")
        else _Rule([f"re:{pattern.removeprefix('+:')}"], _single_format(method, {**settings, **own}))
        for pattern, own in (overrides or {}).items()
    ]


def _single_format(method: str, settings: Settings) -> Precision | None:
    if "quant_algo" in settings:  # null if only the KV cache is quantized
        return _modelopt_format(settings["quant_algo"], settings) if settings["quant_algo"] else None
    if method == "bitnet":
        return FORMATS["ternary-int8"]
    if method == "mxfp4":
        return _weight_only(FORMATS["mxfp4-fp4"])
    if method == "fbgemm_fp8":
        return replace(FORMATS["fp8"], scales=_ROW_SCALES)
    if method == "fp8":
        block = settings.get("weight_block_size")
        return replace(FORMATS["fp8"], scales=_tile_scales(block) if block else None)
    if settings.get("load_in_8bit"):
        return replace(FORMATS["int8"], scales=_ROW_SCALES)
    if settings.get("load_in_4bit") and settings.get("bnb_4bit_use_double_quant"):
        # Double quantization stores each scale in 8 bits, and one fp32 scale for each 256 of those.
        return replace(FORMATS["nf4"], scales=Scales(ELEMENTS["int8"], block=64, extra_bits=32 / 256))
    if settings.get("load_in_4bit"):
        return FORMATS["nf4"]
    if method in ("awq", "gptq", "auto-round"):
        bits = _checked_bits(settings.get("bits", settings.get("w_bit", 4)))
        block = _checked_group_size(settings.get("group_size", settings.get("q_group_size", 128)))
        zero_bits = bits if settings.get("zero_point", True) else 0
        return _integer_format(FORMATS["awq" if method == "awq" else "gptq"], bits, block, zero_bits)
    raise _UnknownFormatError(method or "unnamed")


def _mlx_rules(settings: Settings) -> list[_Rule]:
    """Returns the rules for MLX, which also quantizes the embeddings and the output head.

    A module that is stored differently has its own entry in the settings, keyed by the module's name.
    """

    def stored(own: Settings) -> Precision:
        mode = own.get("mode", "affine")
        if mode in _BLOCK_FLOATS:
            return _weight_only(FORMATS[_BLOCK_FLOATS[mode]])
        if mode != "affine":
            raise _UnknownFormatError(mode)
        return _integer_format(
            FORMATS["mlx"],
            _checked_bits(own["bits"]),
            _checked_group_size(own.get("group_size", 64)),
            zero_bits=16,
        )

    listed = {name: own for name, own in settings.items() if own is False or isinstance(own, dict)}
    rules = _rules_by_format({name: stored(own) if own else None for name, own in listed.items()})
    return [*rules, _Rule((*_BLOCK_MODULES, _HEAD, _EMBEDDINGS), stored(settings))]


def _compressed_tensors_rules(settings: Settings) -> list[_Rule]:
    """Returns the rules for compressed-tensors. Targets that name modules take priority over classes."""
    named, by_class = [], []
    classes = {"Linear": (*_BLOCK_MODULES, _HEAD), "Embedding": (_EMBEDDINGS,)}
    for group in settings["config_groups"].values():
        stored = _group_format(group) if group.get("weights") else None
        targets = group.get("targets") or ["Linear"]
        named.append(_Rule(targets, stored))
        by_class += [_Rule(classes[target], stored) for target in targets if target in classes]
    return named + by_class


def _group_format(group: Settings) -> Precision:
    weights, inputs = group["weights"], group.get("input_activations")
    bits, block = _checked_bits(weights["num_bits"]), _checked_group_size(weights.get("group_size"))
    if weights.get("type", "int") == "int":
        zero_bits = 0 if weights.get("symmetric", True) else bits
        stored = _integer_format(FORMATS["gptq"], bits, block, zero_bits)
    elif name := {(4, 16): "nvfp4", (4, 32): "mxfp4-fp4", (8, 32): "mxfp8"}.get((bits, block or 0)):
        stored = FORMATS[name]
    elif bits == 8:
        scales = Scales(ELEMENTS["fp16"], block) if block or weights.get("strategy") == "channel" else None
        tile = weights.get("block_structure")
        stored = replace(FORMATS["fp8"], scales=_tile_scales(tile) if tile else scales)
    else:
        raise _UnknownFormatError(f"floats of {bits} bits")
    if not inputs or inputs["num_bits"] >= 16:
        return _weight_only(stored)
    element = f"{'int' if inputs.get('type', 'int') == 'int' else 'fp'}{inputs['num_bits']}"
    if element not in FORMATS:
        raise _UnknownFormatError(f"{element} activations")
    return stored if element == stored.activations.name else _with_activation_type(stored, element)


def _modelopt_format(algorithm: str, settings: Settings) -> Precision:
    integers = _integer_format(
        FORMATS["awq"], 4, _checked_group_size(settings.get("group_size", 128)), zero_bits=0
    )
    known = {
        **{name: FORMATS[row] for name, row in _BLOCK_FLOATS.items()},
        "nvfp4_awq": FORMATS["nvfp4"],
        "w4a16_nvfp4": _weight_only(FORMATS["nvfp4"]),
        "fp8": FORMATS["fp8"],
        "fp8_per_channel_per_token": replace(FORMATS["fp8"], scales=_ROW_SCALES),
        "w8a8_sq_per_channel": replace(FORMATS["int8"], scales=_ROW_SCALES),
        "w4a16_awq": integers,
        "w4a8_awq": _with_activation_type(integers, "fp8"),
    }
    if algorithm.lower() not in known:
        raise _UnknownFormatError(algorithm)
    return known[algorithm.lower()]


def _kv_cache_type(settings: Settings) -> str | None:
    stated = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")
    if isinstance(stated, dict):
        stated = f"{'fp' if stated.get('type') == 'float' else 'int'}{stated.get('num_bits')}"
    return {"fp8": "fp8", "int8": "int8"}.get(str(stated).lower())


def _rules_by_format(formats: Mapping[str, Precision | None]) -> list[_Rule]:
    """Merges the modules that share a format into one rule."""
    modules: dict[Precision | None, list[str]] = {}
    for name, stored in formats.items():
        modules.setdefault(stored, []).append(name)
    return [_Rule(names, stored) for stored, names in modules.items()]


def _integer_format(base: Precision, bits: int, block: int | None, zero_bits: int) -> Precision:
    """Returns the weight-only format `base`, with the checkpoint's own bit width and group size."""
    return replace(
        base,
        name=base.name if bits == base.weight_bits else f"{base.name}-{bits}bit",
        weights=ELEMENTS["int4" if bits <= 4 else "int8"],
        packed_bits=bits,
        scales=Scales(ELEMENTS["fp16"], block, zero_bits),
    )


def _weight_only(stored: Precision) -> Precision:
    kind = "int" if stored.weights.limits else "fp"
    return replace(stored.with_activations("fp16"), name=f"{kind}{stored.weight_bits:g}-weight-only")


def _with_activation_type(stored: Precision, activations: str) -> Precision:
    name = "-".join(dict.fromkeys((stored.weights.name, activations)))
    return replace(stored.with_activations(activations), name=name)


def _tile_scales(shape: list[int]) -> Scales:
    outputs, block = map(_checked_group_size, shape)
    return Scales(ELEMENTS["fp32"], block, outputs=outputs or 1)


def _checked_bits(given: object) -> int:
    if not isinstance(given, int) or not 1 <= given <= 8:
        raise ValueError(f"a weight must have from 1 to 8 bits, not {given!r}")
    return given


def _checked_group_size(given: object) -> int | None:
    """Validates a group size. Returns None for one group per row, which tools write as -1, 0 or null."""
    if given is not None and (not isinstance(given, int) or not -1 <= given <= 2**24):
        raise ValueError(f"a group size must be a whole number of weights, not {given!r}")
    return given if given and given > 0 else None
