"""Builds one forward pass of a decoder as a network, in the operators that its ONNX export would have."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnx

from tierbench.errors import InputError
from tierbench.graph import Graph, Layer, Value
from tierbench.models.builder import NetworkBuilder, Tensor
from tierbench.models.decoders.architecture import Architecture
from tierbench.models.decoders.config import DIMS, read_architecture
from tierbench.models.onnx import read_trace
from tierbench.models.onnx.source import Source
from tierbench_kernels.problem import Shape

_DEFAULT_SEQUENCE = 128
_MAX_TOKENS = 2**24
_SLICE_END = 2**62  # a Slice end that lies beyond any axis
_MASKED_SCORE = -1e30
_ROPE_BASE, _RMS_EPSILON = 10000, 1e-6  # fixed, since a config's own values would not change the cost
_Named = TypeVar("_Named", Layer, Value)


@dataclass(frozen=True)
class ForwardPass:
    """One decoder pass, whose inputs are the new tokens, all positions, and a KV cache that it extends."""

    label: str  # the model's name in error messages
    model: Architecture
    sequence: int  # the number of new tokens
    past: int  # the number of earlier, cached tokens
    logits: int  # how many of the last tokens get logits
    dims: Mapping[str, int]  # the --dim sizes that the ONNX reader still has to bind
    notes: tuple[str, ...]

    def source(self) -> Source:
        network = _Decoder(self).build()
        source = Source.of(self.model.name, network.outline(), network.default_dims, network.tensor_reader)
        return replace(source, label=self.label, notes=self.notes)

    def graph(self, batch: int | None) -> Graph:
        """Builds the graph by tracing one block per window size and copying it, which is far quicker."""
        windows = self.model.windows
        distinct_windows = tuple(dict.fromkeys(windows))
        source = replace(self, model=replace(self.model, windows=distinct_windows)).source()
        template = read_trace(source, {}, self.dims, batch).graph()
        return replace(
            _repeat_blocks(template, [distinct_windows.index(window) for window in windows]),
            digest=_digest(template.digest, windows),
            family=_digest(template.family, windows),
            weights_only=True,
        )


def read_pass(config: str | Path, inputs: Mapping[str, Shape], dims: Mapping[str, int]) -> ForwardPass:
    """Reads a config, and returns its forward pass at the sizes that --dim gives."""
    model = read_architecture(config)

    def size(name: str, default: int, low: int, high: int) -> int:
        if dims.get(name, default) not in range(low, high + 1):
            raise InputError(f"{config}: --dim {name}={dims[name]}: give a number from {low} to {high:,}")
        return int(dims.get(name, default))

    if inputs:
        raise InputError(
            f"{config}: a config takes no --input; use --batch, --dim sequence=N and --dim past=N"
        )
    for name in dims.keys() - DIMS:
        raise InputError(f"{config}: --dim names {name!r}, but a config takes {', '.join(DIMS)}")
    past = size("past", 0, 0, _MAX_TOKENS)
    sequence = size("sequence", 1 if past else min(_DEFAULT_SEQUENCE, model.longest_context), 1, _MAX_TOKENS)
    logits = size("logits", 1, 1, sequence)
    blocks = size("blocks", model.blocks, 1, model.blocks)

    notes = list(model.notes)
    if "sequence" not in dims:
        notes.append(
            f"one pass over {sequence:,} new and {past:,} cached tokens; "
            "set them with --dim sequence=N and --dim past=N"
        )
    if model.precision != "fp32":
        notes.append(f"its weights are stored as {model.precision}, but are fp32 here without --precision")
    if blocks < model.blocks:
        notes.append(f"only {blocks} of its {model.blocks} blocks are counted")
    if past + sequence > model.longest_context:
        notes.append(f"{past + sequence:,} tokens exceed its longest context, {model.longest_context:,}")
        if model.family == "gpt2":  # its table of positions ends there
            raise InputError(f"{config}: {notes[-1]}; choose a shorter one")
    unbound_dims = {name: dims[name] for name in dims.keys() & {"batch"}}
    model = replace(model, windows=model.windows[:blocks])
    return ForwardPass(str(config), model, sequence, past, logits, unbound_dims, tuple(notes))


class _Decoder(NetworkBuilder):
    def __init__(self, sizes: ForwardPass) -> None:
        super().__init__()
        self.sizes, self.config = sizes, sizes.model
        self.is_gpt2 = sizes.model.family == "gpt2"
        self.caches: list[tuple[str, int]] = []  # the extended keys and values, with their lengths

    def build(self) -> NetworkBuilder:
        config, sizes, hidden = self.config, self.sizes, self.config.hidden
        tokens = self.input("input_ids", sizes.sequence, dtype=onnx.TensorProto.INT64)
        positions = self.input("position_ids", sizes.past + sizes.sequence, dtype=onnx.TensorProto.INT64)

        self.scope = "positions"
        new = self.slice(positions, 1, -sizes.sequence, _SLICE_END) if sizes.past else positions
        masks = {window: self._mask(positions, new, window) for window in dict.fromkeys(config.windows)}
        rotation = None if self.is_gpt2 else self._rotation(new)

        self.scope = "embedding"
        table = self.weights(config.vocabulary, hidden, fan_in=hidden)
        x = self.node("Gather", table, tokens, name="words" if self.is_gpt2 else "embedded")
        if self.is_gpt2:
            learnt = self.node("Gather", self.random(config.longest_context, hidden), new, name="places")
            x = self.node("Add", x, learnt, name="embedded")

        for block, window in enumerate(config.windows):
            self.scope = f"block{block}/attention"
            y = self._attention(self._norm(x, hidden), self._cached_tokens(window), masks[window], rotation)
            x = self.node("Add", x, y, name="residual")
            self.scope = f"block{block}/mlp"
            x = self.node("Add", x, self._mlp(self._norm(x, hidden)), name="residual")

        self.scope = "head"
        x = self._norm(x, hidden)
        x = self.slice(x, 1, -sizes.logits, _SLICE_END) if sizes.logits < sizes.sequence else x
        head = table if config.tied_embeddings else self.weights(config.vocabulary, hidden, fan_in=hidden)
        logits = self.node("MatMul", x, self.node("Transpose", head), name="logits")
        self.output(logits, sizes.logits, config.vocabulary)
        for name, length in self.caches:
            self.output(name, config.kv_heads, length, config.head_size)
        return self

    def _cached_tokens(self, window: int | None) -> int:
        return self.sizes.past if window is None else min(self.sizes.past, window - 1)

    def _mask(self, positions: str, new: str, window: int | None) -> Tensor:
        """Adds the additive mask, which hides later tokens and those that have left the sliding window."""
        cached = self._cached_tokens(window)
        length = cached + self.sizes.sequence
        keys = self.slice(positions, 1, -length, _SLICE_END) if cached < self.sizes.past else positions
        keys, queries = self.reshape(keys, 0, 1, 1, -1), self.reshape(new, 0, 1, -1, 1)
        visible = self.node("LessOrEqual", keys, queries)
        if window and window < length:
            recent = self.node("Greater", keys, self.node("Sub", queries, self.indices(window)))
            visible = self.node("And", visible, recent)
        return self.node("Where", visible, self.constant(0), self.constant(_MASKED_SCORE), name="penalty")

    def _rotation(self, positions: str) -> tuple[str, str]:
        """Adds the cosines and sines of the rotary embedding."""
        size = self.config.head_size
        frequencies = np.tile(_ROPE_BASE ** (-np.arange(0, size, 2) / size), 2)
        column = self.reshape(self.node("Cast", positions, to=onnx.TensorProto.FLOAT), 0, 1, -1, 1)
        angles = self.node("Mul", column, self.constant(frequencies))
        return self.node("Cos", angles), self.node("Sin", angles)

    def _attention(self, x: str, cached: int, mask: str, rotation: tuple[str, str] | None) -> Tensor:
        config, size = self.config, self.config.head_size
        if self.is_gpt2:
            parts = self.nodes("Split", 3, self._project(x, "qkv"), axis=-1, num_outputs=3)
        else:
            parts = [self._project(x, name) for name in ("query", "key", "value")]
        parts = [self.reshape(part, 0, 0, -1, size) for part in parts]
        if config.family == "qwen3":
            parts[:2] = [self._norm(part, size) for part in parts[:2]]
        query, key, value = (self.transpose(part, 0, 2, 1, 3) for part in parts)
        if rotation:
            query, key = self._rotated(query, *rotation), self._rotated(key, *rotation)
        keys, values = self._with_cache(key, "keys", cached), self._with_cache(value, "values", cached)
        scores = self.node("MatMul", query, self.transpose(keys, 0, 1, 3, 2), name="scores")
        context = self.node("MatMul", self.softmax(scores, size**-0.5, mask), values, name="context")
        y = self.merge_heads(context, 0, 0, -1)
        return self._project(self._norm(y, config.hidden) if config.family == "bitnet" else y, "output")

    def _rotated(self, x: str, cosine: str, sine: str) -> Tensor:
        half = self.config.head_size // 2
        return self.rotary(
            x, [self.slice(x, 3, 0, half), self.slice(x, 3, half, _SLICE_END)], cosine, sine, "rotated"
        )

    def _with_cache(self, new: Tensor, name: str, cached: int) -> Tensor:
        """Appends new keys or values to the cache, and repeats each head for the query heads sharing it."""
        config, length = self.config, cached + self.sizes.sequence
        if cached:
            past = self.input(f"{self.scope}/past_{name}", config.kv_heads, cached, config.head_size)
            new = self.node("Concat", past, new, axis=2, name=name)
        self.caches.append((new, length))
        if config.kv_heads == config.heads:
            return new
        repeats = self.indices(1, 1, config.heads // config.kv_heads, 1, 1)
        repeated = self.node("Expand", self.node("Unsqueeze", new, self.indices(2)), repeats)
        return self.reshape(repeated, 0, config.heads, length, config.head_size)

    def _mlp(self, x: str) -> Tensor:
        if self.is_gpt2:
            return self._project(self._activation(self._project(x, "up")), "down")
        y = self.node("Mul", self._activation(self._project(x, "gate")), self._project(x, "up"), name="gated")
        return self._project(
            self._norm(y, self.config.mlp_width) if self.config.family == "bitnet" else y, "down"
        )

    def _activation(self, x: str) -> Tensor:
        activation = self.config.activation
        if activation == "silu":
            return self.swish(x, "silu")
        if activation.startswith("gelu"):
            return self.node("Gelu", x, approximate="tanh" if activation == "gelu_tanh" else "none")
        y = self.node("Relu", x)
        return self.node("Mul", y, y, name="square") if activation == "relu2" else y

    def _project(self, x: str, name: str) -> Tensor:
        features, width, bias = self.config.linears[name]
        return self.linear(x, features, width, name, bias)

    def _norm(self, x: str, width: int) -> Tensor:
        if self.is_gpt2:
            return self.layer_norm(x, width, name="norm")
        gain, root = self.random(width, mean=1), self.root_mean_square(x, _RMS_EPSILON)
        normalized = self.node("Mul", x, self.node("Div", self.constant(1), root))
        return self.node("Mul", normalized, gain, name="norm")


def _repeat_blocks(template: Graph, originals: list[int]) -> Graph:
    """Builds the full graph, whose block i is a copy of block `originals[i]` of the template."""
    inputs = [value for value in template.inputs if not value.name.startswith("block")]
    outputs = [value for value in template.outputs if not value.name.startswith("block")]
    layers = _in_scopes(template.layers, "positions/", "embedding/")
    for index, original in enumerate(originals):
        scope, (name, value) = f"block{original}/", _renamers(original, index)
        inputs += map(value, _in_scopes(template.inputs, scope))
        outputs += map(value, _in_scopes(template.outputs, scope))
        layers += (_renamed(layer, name, value) for layer in _in_scopes(template.layers, scope))
    renamers = _renamers(max(originals) + 1, len(originals))
    layers += (_renamed(layer, *renamers) for layer in _in_scopes(template.layers, "head/"))
    return replace(template, inputs=tuple(inputs), outputs=tuple(outputs), layers=tuple(layers))


def _in_scopes(items: tuple[_Named, ...], *scopes: str) -> list[_Named]:
    return [each for each in items if each.name.startswith(scopes)]


def _block_input(block: int) -> str:
    """Returns the name of a block's input. One past the last block, it is the output head's input."""
    return f"block{block - 1}/mlp/residual" if block else "embedding/embedded"


def _renamers(original: int, copy: int) -> tuple[Callable[[str], str], Callable[[Value], Value]]:
    """Returns two functions that rename a name and a Value from block `original` to block `copy`."""
    old_scope, new_scope, old_input = f"block{original}/", f"block{copy}/", _block_input(original)

    def name(old: str) -> str:
        return _block_input(copy) if old == old_input else old.replace(old_scope, new_scope)

    @cache
    def value(old: Value) -> Value:
        return replace(old, name=name(old.name))

    return name, value


def _renamed(layer: Layer, name: Callable[[str], str], value: Callable[[Value], Value]) -> Layer:
    return replace(
        layer,
        name=name(layer.name),
        inputs=tuple(map(value, layer.inputs)),
        outputs=tuple(map(value, layer.outputs)),
        matrices=tuple(map(value, layer.matrices)),
        constants=tuple(map(value, layer.constants)),
        operands=tuple(each and value(each) for each in layer.operands),
    )


def _digest(template_digest: str | None, windows: tuple[int | None, ...]) -> str:
    return hashlib.sha256(f"{template_digest} {windows}".encode()).hexdigest()[:16]
