"""Defines `Dataset`, which batches stored inputs for a model, and `ReadyArrays`, its simplest source."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from tierbench.errors import InputError
from tierbench.graph import shape_text
from tierbench.models.datasets.labels import Labels
from tierbench.models.feeds import Feed
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import Shape


class Samples(Protocol):
    """Stored inputs. In its methods, `feeds` describes the model's inputs, with the batch axis first."""

    @property
    def source(self) -> str:
        """The name of the data in error messages."""

    @property
    def count(self) -> int: ...

    @property
    def needs_preprocessing(self) -> bool:
        """Whether the inputs are images whose scaling is unknown."""

    def describe(self, feeds: Sequence[Feed]) -> str:
        """Describes how `take` converts the inputs for the model. Raises InputError if they do not fit it."""

    def verify(self, indices: Array) -> None:
        """Raises InputError if a quick check finds damage in these inputs."""

    def take(self, indices: Array, feeds: Sequence[Feed]) -> list[Array]: ...

    def content(self, indices: Array) -> Iterator[bytes]:
        """Yields bytes that identify these inputs, for hashing."""


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    _samples: Samples
    _labels: Labels | None
    _indices: Array  # the selected rows of `_samples` and `_labels`

    @property
    def count(self) -> int:
        return len(self._indices)

    @property
    def labels(self) -> Array | None:
        return None if self._labels is None else self._labels.values[self._indices]

    def needs_preprocessing(self, feeds: Sequence[Feed]) -> bool:
        """Whether scaling the pixels would be a guess. A uint8 input takes them as they are."""
        return self._samples.needs_preprocessing and feeds[0].dtype != np.uint8

    @cached_property
    def digest(self) -> str:
        """A hash of the selected inputs, which it reads, and of their labels, but not of file names."""
        digest = hashlib.sha256()
        for content in self._samples.content(self._indices):
            digest.update(content)
        if self.labels is not None:
            digest.update(self.labels.astype("<i8").tobytes())
        return digest.hexdigest()[:16]

    def preprocessing(self, feeds: Sequence[Feed]) -> str:
        """Describes the preprocessing in words. Raises InputError if the data does not fit the model."""
        self._batch_size(feeds)
        steps = [self._samples.describe(_batch_first(feeds))]
        if self.count < self._samples.count:
            steps.append(f"a fixed random {self.count:,} of {self._samples.count:,} inputs")
        return "; ".join(steps)

    def check(self, feeds: Sequence[Feed], output_shape: Shape | None = None) -> None:
        """Raises InputError unless the data fits the model's inputs, and its first output if given."""
        self.preprocessing(feeds)
        if output_shape is not None:
            batch = self._batch_size(feeds)
            if batch > 1 and output_shape[:1] != (batch,):
                raise InputError(
                    f"{self._samples.source}: the model's first output is {shape_text(output_shape)}, which "
                    f"has no row for each of its {batch} inputs; use a batch of 1"
                )
            if self._labels is not None:
                self._labels.check(_class_count(self._labels.source, output_shape, batch))
        self._samples.verify(self._indices)

    def batches(self, feeds: Sequence[Feed]) -> Iterator[list[Array]]:
        """Yields the model's inputs in their full shapes. The last batch is filled by repeating its rows."""
        self.preprocessing(feeds)
        size = self._batch_size(feeds)
        for start in range(0, self.count, size):
            indices = np.resize(self._indices[start : start + size], size)
            yield list(map(_to_feed_layout, self._samples.take(indices, _batch_first(feeds)), feeds))

    def outputs(self, feeds: Sequence[Feed], run: Callable[[list[Array]], Sequence[Array]]) -> Array:
        """Calls `run` on every batch, and returns its first output, with one row for each input."""
        size = self._batch_size(feeds)
        # Copied, since a session may overwrite its outputs in the next run.
        rows = [run(inputs)[0].reshape(size, -1).copy() for inputs in self.batches(feeds)]
        return np.concatenate(rows)[: self.count]

    def _batch_size(self, feeds: Sequence[Feed]) -> int:
        sizes = {feed.shape[0] for feed in _batch_first(feeds)}
        if len(sizes) != 1 or 0 in sizes:
            shapes = ", ".join(f"{feed.name} {shape_text(feed.shape)}" for feed in feeds)
            raise InputError(
                f"{self._samples.source}: the model's inputs ({shapes}) share no batch axis, so "
                "data cannot be fed to it; export it with one"
            )
        return sizes.pop()


def _batch_first(feeds: Sequence[Feed]) -> list[Feed]:
    """Moves each feed's batch axis to the front, where stored data has it."""

    def moved(shape: Shape, axis: int | None) -> Shape:
        return (1, *shape) if axis is None else (shape[axis], *shape[:axis], *shape[axis + 1 :])

    return [Feed(feed.name, moved(feed.shape, feed.batch_axis), feed.dtype) for feed in feeds]


def _to_feed_layout(rows: Array, feed: Feed) -> Array:
    return np.ascontiguousarray(np.moveaxis(rows, 0, feed.batch_axis or 0)).reshape(feed.shape)


def _class_count(source: str, output_shape: Shape, batch: int) -> int:
    classes = math.prod(output_shape) // batch
    if classes < 2 or classes not in output_shape:
        raise InputError(
            f"{source}: labels need one score for each class, but the model's first output is "
            f"{shape_text(output_shape)}; give data without labels"
        )
    return classes


@dataclass(frozen=True, eq=False)
class ReadyArrays:
    """Arrays that need no preprocessing. They may be cast and reshaped, but are never scaled."""

    source: str
    arrays: Mapping[str, Array]
    needs_preprocessing = False

    def __post_init__(self) -> None:
        counts = {len(array) if array.ndim else 0 for array in self.arrays.values()}
        if len(counts) != 1 or 0 in counts:
            shapes = ", ".join(
                f"{name!r} is {shape_text(array.shape)}" for name, array in self.arrays.items()
            )
            raise InputError(
                f"{self.source}: {shapes or 'there are no inputs'}; "
                "save the inputs as x and the labels as y, each with one row for each input"
            )

    @property
    def count(self) -> int:
        return len(next(iter(self.arrays.values())))

    def describe(self, feeds: Sequence[Feed]) -> str:
        for name, feed in zip(self._array_names(feeds), feeds, strict=True):
            if cause := _mismatch_reason(self.arrays[name], feed):
                raise InputError(f"{self.source}: {name!r} {cause}")
        return "none: model-ready inputs"

    def verify(self, indices: Array) -> None:
        for name, array in self.arrays.items():
            if array.dtype.kind == "f" and array.size and not np.isfinite([array.min(), array.max()]).all():
                raise InputError(f"{self.source}: {name!r} holds NaN or infinity; remove those inputs")

    def take(self, indices: Array, feeds: Sequence[Feed]) -> list[Array]:
        return [
            np.ascontiguousarray(self.arrays[name][indices], feed.dtype).reshape(feed.shape)
            for name, feed in zip(self._array_names(feeds), feeds, strict=True)
        ]

    def content(self, indices: Array) -> Iterator[bytes]:
        for _, array in sorted(self.arrays.items()):
            yield from array_content(array, indices)

    def _array_names(self, feeds: Sequence[Feed]) -> list[str]:
        """Returns the name of the array that feeds each of the model's inputs."""
        if all(feed.name in self.arrays for feed in feeds):
            return [feed.name for feed in feeds]
        if len(feeds) == 1:
            only = (
                list(self.arrays) if len(self.arrays) == 1 else [n for n in self.arrays if n.lower() == "x"]
            )
            if only:
                return only[:1]
        wanted = " and ".join(repr(feed.name) for feed in feeds) if len(feeds) > 1 else "'x'"
        raise InputError(
            f"{self.source}: it holds {', '.join(map(repr, self.arrays))}; "
            f"save the model's inputs as {wanted}, and the labels as 'y'"
        )


def array_content(array: Array, indices: Array) -> Iterator[bytes]:
    yield f"{array.dtype.str} {array.shape[1:]}".encode()
    for index in indices:
        yield array[index].tobytes()


def _mismatch_reason(array: Array, feed: Feed) -> str | None:
    takes = f"the model's input {feed.name!r} takes"
    if not _is_safe_reshape(array.shape[1:], feed.shape[1:]):
        return (
            f"holds inputs of {shape_text(array.shape[1:])}, but {takes} {shape_text(feed.shape[1:])}; "
            "save them in that shape, one to a row"
        )
    is_int, wants_int = array.dtype.kind in "biu", feed.dtype.kind in "biu"
    if array.dtype.kind not in "biuf" or is_int != wants_int:
        fix = ", or choose a preprocessing if they are pixels" if array.dtype == np.uint8 else ""
        return f"holds {array.dtype}, but {takes} {feed.dtype}; save it as that{fix}"
    if array.size:
        span = np.array([array.min(), array.max()])
        with np.errstate(over="ignore"):
            cast = span.astype(feed.dtype)
        if cast.tolist() != span.tolist() if is_int else (np.isinf(cast) & np.isfinite(span)).any():
            return f"ranges from {span[0]} to {span[1]}, but {takes} {feed.dtype}; save values that it holds"
    return None


def _is_safe_reshape(stored: Shape, wanted: Shape) -> bool:
    """Whether the reshape only adds or drops axes of size 1, or flattens a 2-D image."""
    have, want = ([size for size in shape if size != 1] for shape in (stored, wanted))
    return have == want or (len(have) == 2 and want == [math.prod(have)])
