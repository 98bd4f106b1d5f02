"""Lists single GEMMs and convolutions to time: from a CSV file, from MxNxK, or the built-in sweep."""

import logging
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from tierbench.errors import InputError
from tierbench.table import Row, read_table, rename_columns
from tierbench.wording import listing
from tierbench_kernels.problem import ConvProblem, GemmProblem, Problem

MAX_SIZE = 2**31 - 1
_GEMM_COLUMNS = ("m", "n", "k")
_CONV_COLUMNS = ("h", "w", "c", "k", "filter_h", "filter_w")
_CONV_OPTIONS = ("n", "pad_h", "pad_w", "stride_h", "stride_w", "dilation_h", "dilation_w", "groups")
_UNSUPPORTED_COLUMNS = {"pad", "padding", "stride", "strides", "dilation", "dilations", "group"}
_DEEPBENCH_COLUMNS = ("a_transposed", "b_transposed")
_SHARED_COLUMNS = ("name", "set", "batch")
# The keys have no underscores, so that STRIDEH matches stride_h.
_STANDARD_NAMES = {
    name.replace("_", ""): name for name in (*_CONV_COLUMNS, *_CONV_OPTIONS, *_DEEPBENCH_COLUMNS)
}
_STANDARD_NAMES |= {"batchsize": "batch", "paddingh": "pad_h", "paddingw": "pad_w"}
_log = logging.getLogger("tierbench")


@dataclass(frozen=True)
class NamedProblem:
    name: str
    problem: Problem


def parse_gemm(text: str) -> NamedProblem:
    """Parses MxNxK, which multiplies (M, K) activations by (K, N) weights."""
    parts = re.split(r"\s*[xX*\u00d7]\s*", text.strip())
    sizes = [int(part) for part in parts if re.fullmatch(r"[0-9]{1,10}", part)]
    if not len(parts) == len(sizes) == 3 or not all(1 <= size <= MAX_SIZE for size in sizes):
        raise InputError(
            f"--gemm {text!r}: expected MxNxK, each from 1 to {MAX_SIZE:,}, as in --gemm 1024x1024x1024"
        )
    problem = GemmProblem(m=sizes[0], n=sizes[1], k=sizes[2])
    return NamedProblem(str(problem), problem)


def read_shapes(path: str | Path) -> list[NamedProblem]:
    """Reads a CSV list of GEMMs or convolutions as fp32 problems. DeepBench's columns are also accepted."""
    expected = (
        f"the columns {', '.join(_GEMM_COLUMNS)} for GEMMs, or {', '.join(_CONV_COLUMNS)} for convolutions"
    )
    rows, shapes = rename_columns(read_table(Path(path), _is_header, expected), _standard_name), []
    for row in rows:
        problem = _read_gemm(row) if "m" in row.columns else _read_conv(row)
        shapes.append(NamedProblem(row.text("name") or f"{row.text('set')} {problem}".strip(), problem))
    if unread := _ignored_columns(rows[0].columns):  # the user may have meant one as a size or a precision
        _log.warning("%s: these columns were not read: %s", path, listing(unread))
    return shapes


def default_sweep() -> list[NamedProblem]:
    """Returns a few GEMMs and convolutions, from ones that fit in L1 to ones that only stream weights."""

    def conv(
        size: int, channels: int, filters: int, kernel: int, stride: int = 1, groups: int = 1
    ) -> Problem:
        pad = kernel // 2
        return ConvProblem(
            height=size,
            width=size,
            channels=channels,
            filters=filters,
            kernel=(kernel, kernel),
            stride=(stride, stride),
            padding=(pad, pad, pad, pad),
            groups=groups,
        )

    problems = {
        "square-64": GemmProblem(m=64, n=64, k=64),
        "square-256": GemmProblem(m=256, n=256, k=256),
        "square-1024": GemmProblem(m=1024, n=1024, k=1024),
        "bert-ffn-up": GemmProblem(m=128, n=3072, k=768),
        "batch-8": GemmProblem(m=8, n=4096, k=4096),
        "gemv-4096": GemmProblem(m=1, n=4096, k=4096),
        "conv-stem": conv(224, 3, 64, 7, stride=2),
        "conv-3x3": conv(28, 128, 128, 3),
        "conv-1x1": conv(56, 256, 64, 1),
        "conv-depthwise": conv(56, 128, 128, 3, groups=128),
    }
    return [NamedProblem(name, problem) for name, problem in problems.items()]


def _is_header(names: Collection[str]) -> bool:
    return set(_GEMM_COLUMNS if "m" in names else _CONV_COLUMNS) <= set(map(_standard_name, names))


def _standard_name(column: str) -> str:
    return _STANDARD_NAMES.get(column.replace("_", ""), column)


def _ignored_columns(columns: frozenset[str]) -> list[str]:
    if "m" in columns:
        read = {*_GEMM_COLUMNS, *(_DEEPBENCH_COLUMNS if columns.issuperset(_DEEPBENCH_COLUMNS) else ())}
    else:
        read = {*_CONV_COLUMNS, *_CONV_OPTIONS}
    return sorted(columns - read - {"", *_SHARED_COLUMNS})


def _read_size(row: Row, column: str, default: int | None = None, minimum: int = 1) -> int:
    size = row.integer(column, default)
    if not minimum <= size <= MAX_SIZE:
        raise row.error(f"{column} is {size}; it must be from {minimum} to {MAX_SIZE:,}")
    return size


def _read_gemm(row: Row) -> Problem:
    m, n, k = (_read_size(row, column) for column in _GEMM_COLUMNS)
    if row.columns.issuperset(_DEEPBENCH_COLUMNS):  # DeepBench's weights are m x k, and its batch is n
        m, n = n, m
    return GemmProblem(m=m, n=n, k=k, batch=_read_size(row, "batch", 1))


def _read_conv(row: Row) -> Problem:
    # Ignoring such a column would time a different problem.
    if unknown := _UNSUPPORTED_COLUMNS.intersection(row.columns):
        raise InputError(
            f"{row.path}: unknown column {min(unknown)!r}; the optional ones are {', '.join(_CONV_OPTIONS)}"
        )
    if {"n", "batch"} <= row.columns:
        raise InputError(f"{row.path}: n and batch both give the batch; keep one")

    def pair(stem: str, default: int | None = None, minimum: int = 1) -> tuple[int, int]:
        return _read_size(row, f"{stem}_h", default, minimum), _read_size(row, f"{stem}_w", default, minimum)

    height, width, channels, filters = (_read_size(row, column) for column in "hwck")
    batch, groups = _read_size(row, "n" if "n" in row.columns else "batch", 1), _read_size(row, "groups", 1)
    kernel, stride, dilation, pad = pair("filter"), pair("stride", 1), pair("dilation", 1), pair("pad", 0, 0)
    try:
        return ConvProblem(
            batch=batch,
            height=height,
            width=width,
            channels=channels,
            filters=filters,
            kernel=kernel,
            stride=stride,
            padding=(*pad, *pad),
            dilation=dilation,
            groups=groups,
        )
    except ValueError as error:
        raise row.error(str(error)) from None
