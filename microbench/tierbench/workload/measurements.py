"""Whole-network measurements that were made elsewhere, as a user's CSV file gives them."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from tierbench.errors import InputError
from tierbench.results.catalogue import plain_name
from tierbench.results.datasheets import ARITHMETICS
from tierbench.workload.arithmetic import main_precision
from tierbench.workload.builtin import BUILTIN_NAMES
from tierbench.workload.decimals import read_decimals, with_units
from tierbench.workload.graph import Graph
from tierbench.workload.models import load_model
from tierbench.workload.table import Row

MAX_MODELS = 100  # that have to be loaded and counted
_FEWEST = 500  # a smaller count was meant in millions or billions
EXPECTED = "the columns model, and latency_ms or inputs_per_second"


@dataclass(frozen=True)
class Measurement:
    line: int
    device: str  # as the file spells it; empty where it names none
    model: str
    precision: str
    ops: float  # of one input
    weights: float | None
    inputs: int  # that are under way at once
    seconds: float | None  # of those inputs together. This or the rate is known
    inputs_per_second: float | None
    counted_as: Literal["batch", "threads", "stream"] = "batch"
    system_seconds: float | None = None
    top1: float | None = None
    top5: float | None = None
    idle_watts: float | None = None
    watts: float | None = None

    @property
    def batch_seconds(self) -> float:
        return self.seconds or self.inputs / (self.inputs_per_second or 0)


class _Quantity(NamedTuple):
    names: str  # a pattern for its header. A unit may stand before it or after it
    units: Mapping[str, float]  # with "" among them where the unit may be left out


_COUNTS = {"": 1.0, "k": 1e3, "m": 1e6, "million": 1e6, "millions": 1e6, "g": 1e9, "b": 1e9, "t": 1e12}
TIMES = {"s": 1.0, "sec": 1.0, "seconds": 1.0, "ms": 1e-3, "msec": 1e-3, "milliseconds": 1e-3}
TIMES |= {"us": 1e-6, "\u03bcs": 1e-6, "usec": 1e-6, "microseconds": 1e-6, "ns": 1e-9}
_THINGS = ("inputs", "images", "img", "frames", "samples", "inferences", "inf")
_RATES = ("fps", "ips", "qps", *(a + b for b in ("pers", "s", "sec", "persec", "persecond") for a in _THINGS))
_QUANTITIES = {
    "latency": _Quantity("latency|time", TIMES),
    "throughput": _Quantity("|".join(("throughput", *_RATES)), dict.fromkeys(("", *_RATES), 1.0)),
    "macs": _Quantity("macs?", _COUNTS),
    "ops": _Quantity("ops?", _COUNTS),
    "weights": _Quantity("weights|params|parameters", _COUNTS),
    "power": _Quantity("power", {"w": 1.0, "watts": 1.0, "mw": 1e-3}),
}
_COUNTS_OR_RATES = ("gops", "mops")
_LABELS = {
    "device": "device|hardware|platform",
    "model": "(model|network)(name)?",
    "precision": "precision|datatype|dtype",
    "batch": "batch(size)?",
}
_PRECISIONS = {plain_name(name): name for name in ARITHMETICS} | {
    **dict.fromkeys(("float32", "float", "f32"), "fp32"),
    **dict.fromkeys(("float16", "half", "f16"), "fp16"),
    **{"bfloat16": "bf16", "uint8": "int8", "int1": "binary"},
}


def is_header(names: Collection[str]) -> bool:
    meanings = {meaning[0] for meaning in map(header_meaning, names) if meaning}
    return "model" in meanings and not meanings.isdisjoint(("latency", "throughput"))


def read_measurements(rows: Sequence[Row]) -> tuple[list[Measurement], list[str]]:
    """The rows' measurements, and notes on what was not used."""
    rows = with_units(rows)
    path, columns, units, unused = rows[0].path, dict[str, str](), dict[str, str](), []
    for header in sorted(filter(None, rows[0].columns)):
        if (meaning := header_meaning(header)) is None:
            unused.append(header)
        elif (plain := plain_name(header)) in _COUNTS_OR_RATES:
            raise InputError(
                f"{path}: {header} may be one input's operations, or those of a second; "
                f"head it ops ({plain[0].upper()}) or {plain[0].upper()}OP/s"
            )
        elif columns.setdefault(meaning[0], header) != header:
            raise InputError(
                f"{path}: {columns[meaning[0]]} and {header} both give the {meaning[0]}; keep one"
            )
        else:
            units[meaning[0]] = meaning[1]
    figures = {
        key: read_figures(rows, columns.get(key, ""), quantity.units, units.get(key, ""))
        for key, quantity in _QUANTITIES.items()
    }
    graphs: dict[str, Graph] = {}
    measurements = []
    for index, row in enumerate(rows):
        given = {key: column[index] for key, column in figures.items()}
        text = {key: row.text(columns[key]) if key in columns else "" for key in _LABELS}
        if not text["model"]:
            raise row.error("the model is empty; give a built-in name, an ONNX file, or a name and its macs")
        if not (given["latency"] or given["throughput"]):
            raise row.error("it has neither a latency nor a throughput; give one, or remove the row")
        ops, weights, batch = given["ops"] or 2 * (given["macs"] or 0), given["weights"], 1
        model, precision = text["model"], text["precision"]
        if 0 < ops < _FEWEST or (weights or _FEWEST) < _FEWEST:
            raise row.error(
                "a count is too small for a network; give it in full, or with a unit, as in 4.1 G"
            )
        if ops and not precision:
            raise row.error("a model that is given by its counts needs a precision; fill a column precision")
        if not ops:
            graph = _graph(row, model, graphs)
            ops, weights, batch = 2 * graph.macs / graph.batch, graph.weights, graph.batch
            model, precision = _builtin(model) or model, precision or main_precision(graph)
        measurements.append(
            Measurement(
                line=row.line,
                device=text["device"],
                model=model,
                precision=read_precision(row, precision),
                ops=ops,
                weights=weights,
                inputs=read_inputs(row, columns["batch"], batch) if "batch" in columns else batch,
                seconds=given["latency"],
                inputs_per_second=given["throughput"],
                watts=given["power"],
            )
        )
    return measurements, [f"these columns were not read: {', '.join(unused)}"] if unused else []


def read_figures(
    rows: Sequence[Row], column: str, units: Mapping[str, float], unit: str = ""
) -> list[float | None]:
    """A column of positive numbers, some of which may be absent. A cell's own unit outranks the header's."""
    filled = [row for row in rows if column and plain_name(row.text(column)) not in ("", "na", "nan", "nm")]
    figures = {}
    for row, (number, own) in zip(filled, read_decimals(filled, column) if filled else (), strict=True):
        scale = units.get(_unit_name(own) or unit)
        if scale is None:
            known = ", ".join(list(filter(None, units))[:7]).replace("pers", "/s")
            raise row.error(f"{column} has no known unit; put one in the header or the cell: {known}")
        if not 1e-12 <= number * scale <= 1e18:
            raise row.error(f"{column} is {row.text(column)!r}; give a figure above 0, or leave it empty")
        figures[row.line] = number * scale
    return [figures.get(row.line) for row in rows]


def _unit_name(unit: str) -> str:
    """`img/s` is a rate, but `m/s` is no `ms`."""
    return plain_name(unit.replace("/", "per"))


def read_precision(row: Row, text: str) -> str:
    if plain_name(text) not in _PRECISIONS:
        raise row.error(f"the precision is {text[:40]!r}; choose from {', '.join(ARITHMETICS)}")
    return _PRECISIONS[plain_name(text)]


def read_inputs(row: Row, column: str, default: int | None = None) -> int:
    inputs = row.integer(column, default)
    if not 1 <= inputs <= 10**9:
        raise row.error(f"{column} is {inputs}; give 1 or more, up to a billion")
    return inputs


def header_meaning(header: str) -> tuple[str, str] | None:
    """What a header stands for, and the unit in it."""
    plain = plain_name(header)
    if plain == "tops" or re.search(r"(op|mac)s?[\W_]*/_?s(ec\w*)?\b", header):  # a speed, which is no count
        return None
    for key, names in _LABELS.items():
        if re.fullmatch(names, plain):
            return key, ""
    for key, (names, units) in _QUANTITIES.items():
        unit = "|".join(units)
        if match := re.fullmatch(f"({unit})?(?:{names})(?:in)?({unit})?", plain):
            return key, match[1] or match[2] or ""
    return ("latency", plain) if plain in TIMES and len(plain) > 1 else None


def _builtin(model: str) -> str | None:
    return next((name for name in BUILTIN_NAMES if plain_name(name) == plain_name(model)), None)


def _graph(row: Row, model: str, graphs: dict[str, Graph]) -> Graph:
    """An ONNX file is looked for beside the CSV file first."""
    name = _builtin(model) or model
    if name not in graphs:
        if len(graphs) == MAX_MODELS:
            raise row.error(
                f"the limit is {MAX_MODELS} models; give their macs and weights, or split the file"
            )
        beside = row.path.parent / name
        try:
            graph = load_model(beside if Path(name).suffix and os.path.exists(beside) else name)  # noqa: PTH110
        except InputError as error:
            raise row.error(f"{error}; or give its counts, in columns macs and weights") from None
        if graph.uncounted or not graph.macs:
            raise row.error(f"not all of {model}'s work can be counted; give it in columns macs and weights")
        graphs[name] = graph
    return graphs[name]
