"""Describes a decoder-only transformer by its sizes, and computes the memory that it needs."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tierbench.graph.precisions import head_precision
from tierbench_kernels.precision import FLOATS, FORMATS, NETWORK_PRECISIONS, Precision


class Linear(NamedTuple):
    """A fully connected layer with `features` inputs and `width` outputs."""

    features: int
    width: int
    bias: bool


@dataclass(frozen=True)
class Storage:
    """The number format of each of a model's tensors."""

    main: Precision  # the format of the blocks' matrices, other than `exceptions`
    head: Precision
    embeddings: Precision
    floats: str  # the type of the biases and norms
    kv_cache: str | None = None  # the KV cache's type, if the checkpoint gives one narrower than `floats`
    # Keyed by (block, matrix name).
    exceptions: Mapping[tuple[int, str], Precision] = field(default_factory=dict)
    # A message if the checkpoint's format is unknown. The other fields then ignore its quantization.
    unknown: str | None = None

    @classmethod
    def of(cls, name: str, dtype: str | None) -> "Storage":
        """Returns the usual storage of a model that is converted to the format `name`.

        A format in which tierbench runs networks is stored as `retype` stores it. A GGUF format also
        quantizes the embeddings and the output head, though never below four bits. Any other format follows
        published checkpoints, which keep those two in 16-bit floats.
        """
        main = FORMATS[name]
        if main.runs_networks:
            head = FORMATS[head_precision(name)]
            return cls(main, head, head, name if name in FLOATS else "fp32")
        if main.activation_block:
            head = main if head_precision(name) == name else FORMATS["q8_0"]
            return cls(main, head, head, "fp32")
        floats = half_type(dtype)
        main = main.with_activations(floats) if main.weight_only else main
        return cls(main, FORMATS[floats], FORMATS[floats], floats)


def _format_for_depth(stored: Precision, depth: int) -> Precision:
    """Returns the first of `stored`, q4_0 and fp16 whose blocks divide a row of `depth` weights."""
    choices = (stored, FORMATS["q4_0"], FORMATS["fp16"])
    return next(each for each in choices if depth % each.depth_multiple == 0)


def half_type(dtype: str | None) -> str:
    """Returns the 16-bit float type in which a model multiplies its dequantized weights."""
    return "bf16" if dtype == "bf16" else "fp16"


@dataclass(frozen=True)
class Architecture:
    name: str
    family: str
    hidden: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    longest_context: int
    # Each block's attention window in tokens, including the current one; None means no limit.
    windows: tuple[int | None, ...]
    activation: str
    tied_embeddings: bool  # the output head shares the embedding table's weights
    storage: Storage
    linears_with_bias: frozenset[str] = frozenset()
    dtype: str | None = None  # the type of the checkpoint's unquantized tensors, if the config gives it
    notes: tuple[str, ...] = ()

    @property
    def precision(self) -> str:
        """The name of the format in which the blocks' weights are stored."""
        return self.storage.main.name

    @property
    def blocks(self) -> int:
        return len(self.windows)

    @property
    def linears(self) -> dict[str, Linear]:
        """A block's fully connected layers, by name."""
        hidden, queries, keys = self.hidden, self.heads * self.head_size, self.kv_heads * self.head_size
        if self.family == "gpt2":
            family_sizes = {"qkv": (hidden, 3 * hidden)}
        else:
            family_sizes = {"query": (hidden, queries), "key": (hidden, keys), "value": (hidden, keys)}
            family_sizes["gate"] = (hidden, self.mlp_width)
        sizes = family_sizes | {
            "output": (queries, hidden),
            "up": (hidden, self.mlp_width),
            "down": (self.mlp_width, hidden),
        }
        return {name: Linear(k, n, name in self.linears_with_bias) for name, (k, n) in sizes.items()}

    def converted(self, precision: str) -> "Architecture":
        """Returns the model in the format `precision`.

        If that is already its format, the checkpoint's own storage is kept, unless it is one of
        `NETWORK_PRECISIONS`.
        """
        if precision == self.precision and precision not in NETWORK_PRECISIONS:
            return self
        return self.stored_as(precision)

    def stored_as(self, precision: str) -> "Architecture":
        """Returns the model in the usual storage of the format `precision`.

        A matrix whose rows are not a whole number of quantization blocks gets a fallback format, and a note.
        """
        storage = Storage.of(precision, self.dtype)
        head = _format_for_depth(storage.head, self.hidden)
        formats = {
            name: _format_for_depth(storage.main, each.features) for name, each in self.linears.items()
        }
        fallbacks = {name: stored for name, stored in formats.items() if stored != storage.main}
        exceptions = {(block, name): fallbacks[name] for name in fallbacks for block in range(self.blocks)}
        fallbacks |= {} if head == storage.head else {"logits": head}
        notes = [
            f"{precision}'s blocks do not divide the rows of "
            f"{', '.join(name for name in fallbacks if fallbacks[name] == stored)}, which are {stored.name}"
            for stored in dict.fromkeys(fallbacks.values())
        ]
        storage = replace(storage, head=head, embeddings=head, exceptions=exceptions)
        return replace(self, storage=storage, notes=(*self.notes, *notes))

    def block_matrices(self) -> Iterator[tuple[Precision, Linear, int]]:
        """Yields (format, layer, count) for each distinct kind of matrix in the transformer blocks."""
        for name, linear in self.linears.items():
            counts = Counter(
                stored
                for (block, product), stored in self.storage.exceptions.items()
                if product == name and block < self.blocks
            )
            counts[self.storage.main] += self.blocks - counts.total()
            yield from ((stored, linear, count) for stored, count in counts.items() if count)

    @property
    def block_bytes(self) -> int:
        """The size of all the blocks' matrices, with their scales and zero points."""
        return sum(
            count * stored.matrix_bytes(linear.features, linear.width)
            for stored, linear, count in self.block_matrices()
        )

    @property
    def head_bytes(self) -> int:
        return self.storage.head.matrix_bytes(self.hidden, self.vocabulary)

    @property
    def weight_bytes(self) -> int:
        """The size of all the model's parameters in memory."""
        table_bytes = (
            0 if self.tied_embeddings else self.storage.embeddings.matrix_bytes(self.hidden, self.vocabulary)
        )
        other_bytes = FORMATS[self.storage.floats].weights.dense_bytes(self._other_parameters)
        return self.block_bytes + self.head_bytes + table_bytes + other_bytes

    @property
    def network_bytes(self) -> int:
        """The size of its weights as an fp32 network, which stores a tied embedding table twice."""
        return replace(self, tied_embeddings=False).converted("fp32").weight_bytes

    def kv_bytes(self, tokens: int, precision: str) -> int:
        """Returns the size of one sequence's KV cache. A block caches no more than its sliding window."""
        cached_tokens = sum(min(tokens, window or tokens) for window in self.windows)
        return FORMATS[precision].weights.dense_bytes(cached_tokens * 2 * self.kv_heads * self.head_size)

    @property
    def _other_parameters(self) -> int:
        """The number of parameters in biases, norms and learnt position embeddings."""
        biases = self.blocks * sum(each.width for each in self.linears.values() if each.bias)
        norms = (2 * self.blocks + 1) * self.hidden
        if self.family == "gpt2":
            return biases + 2 * norms + self.longest_context * self.hidden
        inner_norms = {"qwen3": 2 * self.head_size, "bitnet": self.hidden + self.mlp_width}.get(
            self.family, 0
        )
        return biases + norms + self.blocks * inner_norms
