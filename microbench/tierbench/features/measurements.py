"""Reads whole-network measurements that were made elsewhere, from a CSV file.

The file has either the user's own columns or those of QuTiBench's experimental_data.csv (Blott et al.,
arXiv 1909.05009).
"""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from tierbench.errors import InputError
from tierbench.graph import Graph
from tierbench.graph.precisions import main_precision
from tierbench.models.builtin import BUILTIN_NAMES
from tierbench.models.spec import load_model
from tierbench.results.catalogue import plain_name
from tierbench.roofline.datasheet import Totals
from tierbench.table import Row, read_decimals, read_table, rename_columns, with_units
from tierbench_kernels.precision import ARITHMETICS

_MAX_MODELS = 100  # at most this many models are loaded to count MACs that the file does not give
_SMALLEST_COUNT = 500  # a smaller count of operations or weights must be missing its unit, such as M or G


@dataclass(frozen=True)
class Measurement:
    line: int
    device: str  # as the file spells it; empty where it names none
    model: str
    precision: str
    ops: float  # the operations for one input
    weights: float | None
    inputs: int  # the number of inputs that are processed at the same time
    seconds: float | None  # the latency of all `inputs`; None only if `inputs_per_second` is known
    inputs_per_second: float | None
    counted_as: Literal["batch", "threads", "stream"] = "batch"  # how the inputs run at the same time
    system_seconds: float | None = None  # the latency with transfers
    top1: float | None = None
    top5: float | None = None
    idle_watts: float | None = None
    watts: float | None = None

    @property
    def batch_seconds(self) -> float:
        return self.seconds or self.inputs / (self.inputs_per_second or 0)

    @property
    def totals(self) -> Totals:
        return Totals(self.model, self.ops, self.weights or 0, self.precision, self.inputs)


class _Quantity(NamedTuple):
    names: str  # a regular expression for the column's header; a unit may come before or after it
    units: Mapping[str, float]  # each unit's scale; the key "" is present if the unit may be left out


_COUNT_UNITS = {"": 1.0, "k": 1e3, "m": 1e6, "million": 1e6, "millions": 1e6, "g": 1e9, "b": 1e9, "t": 1e12}
SECONDS_PER_UNIT = {"s": 1.0, "sec": 1.0, "seconds": 1.0, "ms": 1e-3, "msec": 1e-3, "milliseconds": 1e-3}
SECONDS_PER_UNIT |= {"us": 1e-6, "\u03bcs": 1e-6, "usec": 1e-6, "microseconds": 1e-6, "ns": 1e-9}
_INPUT_WORDS = ("inputs", "images", "img", "frames", "samples", "inferences", "inf")
_RATE_UNITS = (
    "fps",
    "ips",
    "qps",
    *(a + b for b in ("pers", "s", "sec", "persec", "persecond") for a in _INPUT_WORDS),
)
_QUANTITIES = {
    "latency": _Quantity("latency|time", SECONDS_PER_UNIT),
    "throughput": _Quantity("|".join(("throughput", *_RATE_UNITS)), dict.fromkeys(("", *_RATE_UNITS), 1.0)),
    "macs": _Quantity("macs?", _COUNT_UNITS),
    "ops": _Quantity("ops?", _COUNT_UNITS),
    "weights": _Quantity("weights|params|parameters", _COUNT_UNITS),
    "power": _Quantity("power", {"w": 1.0, "watts": 1.0, "mw": 1e-3}),
}
_AMBIGUOUS_HEADERS = ("gops", "mops")
_TEXT_COLUMNS = {
    "device": "device|hardware|platform",
    "model": "(model|network)(name)?",
    "precision": "precision|datatype|dtype",
    "batch": "batch(size)?",
}
_PRECISION_SPELLINGS = {plain_name(name): name for name in (*ARITHMETICS, "tf32")} | {
    **dict.fromkeys(("float32", "float", "f32", "single"), "fp32"),
    **dict.fromkeys(("float16", "half", "f16"), "fp16"),
    **dict.fromkeys(("uint8", "i8", "u8"), "int8"),
    **{"tensorfloat32": "tf32", "bfloat16": "bf16", "int1": "binary"},
}

_QUTIBENCH_INPUTS = "batch/thread/stream"
_QUTIBENCH_REQUIRED = {"nn_topology", "hwtype", _QUTIBENCH_INPUTS, "lat_comp", "gops", "pruning_factor"}
_QUTIBENCH_OPTIONAL = {"datatype", "precision", "nn_total_operations"}
# The file gives no model sizes. These are QuTiBench's, in millions of weights, by the percentage of a
# network's channels that pruning has kept. ResNet-50 v1.5 only moves a stride, and so is as large as v1.
_QUTIBENCH_WEIGHTS: dict[str, dict[float, float]] = {
    "googlenetv1": {100: 6},
    "mobilenetv1": {100: 4.2},
    "resnet50": {100: 25.5, 80: 23.7, 50: 15.8, 30: 10.1},
    "resnet50v15": {100: 25.5},
    "efficientnets": {100: 5.4},
    "efficientnetm": {100: 6.9},
    "efficientnetl": {100: 10.6},
    "cnv": {100: 6.16, 50: 1.54, 25: 0.39, 12.5: 0.1},
    "mlp": {100: 10.01, 50: 2.91, 25: 0.93, 12.5: 0.33},
}
# Maps a field of Measurement to its QuTiBench column, and to the factor that converts the column's unit.
_QUTIBENCH_FIGURES = {
    "seconds": ("lat_comp", 1e-3),
    "system_seconds": ("lat_sys", 1e-3),
    "inputs_per_second": ("fps_comp", 1.0),
    "top1": ("top1", 0.01),
    "top5": ("top5_[%]", 0.01),
    "idle_watts": ("idle_pwr_w", 1.0),
    "watts": ("full_pwr_w", 1.0),
}
_QUTIBENCH_COLUMNS = {
    plain_name(name): name
    for name in (*_QUTIBENCH_REQUIRED, *_QUTIBENCH_OPTIONAL, *(c for c, _ in _QUTIBENCH_FIGURES.values()))
}
_QUTIBENCH_NOTE = (
    "from QuTiBench's layout: the board's base power, the system throughput, and the columns that are "
    "derived from others were not read"
)


def read_measurements(path: Path) -> tuple[list[Measurement], list[str]]:
    """Returns a file's measurements, and notes on the columns that were not read."""
    rows = read_table(
        path,
        lambda names: _is_qutibench_header(names) or _is_custom_header(names),
        "the columns model, and latency_ms or inputs_per_second",
    )
    return (
        _qutibench_measurements(rows) if _is_qutibench_header(rows[0].columns) else _custom_measurements(rows)
    )


def _is_custom_header(names: Collection[str]) -> bool:
    meanings = {meaning[0] for meaning in map(header_meaning, names) if meaning}
    return "model" in meanings and not meanings.isdisjoint(("latency", "throughput"))


def _custom_measurements(rows: Sequence[Row]) -> tuple[list[Measurement], list[str]]:
    rows = with_units(rows)
    path, columns, units, unused = rows[0].path, dict[str, str](), dict[str, str](), []
    for header in sorted(filter(None, rows[0].columns)):
        if (meaning := header_meaning(header)) is None:
            unused.append(header)
        elif (plain := plain_name(header)) in _AMBIGUOUS_HEADERS:
            raise InputError(
                f"{path}: {header} may be one input's operations, or those of a second; "
                f"name the column ops ({plain[0].upper()}) or {plain[0].upper()}OP/s"
            )
        elif columns.setdefault(meaning[0], header) != header:
            raise InputError(
                f"{path}: {columns[meaning[0]]} and {header} both give the {meaning[0]}; keep one"
            )
        else:
            units[meaning[0]] = meaning[1]
    figures = {
        key: read_numbers(rows, columns.get(key, ""), quantity.units, units.get(key, ""))
        for key, quantity in _QUANTITIES.items()
    }
    graphs: dict[str, Graph] = {}
    measurements = []
    for index, row in enumerate(rows):
        given = {key: column[index] for key, column in figures.items()}
        text = {key: row.text(columns[key]) if key in columns else "" for key in _TEXT_COLUMNS}
        if not text["model"]:
            raise row.error("the model is empty; give a built-in name, an ONNX file, or a name and its macs")
        if not (given["latency"] or given["throughput"]):
            raise row.error("it has neither a latency nor a throughput; give one, or remove the row")
        ops, weights, batch = given["ops"] or 2 * (given["macs"] or 0), given["weights"], 1
        model, precision = text["model"], text["precision"]
        if 0 < ops < _SMALLEST_COUNT or (weights or _SMALLEST_COUNT) < _SMALLEST_COUNT:
            raise row.error(
                "a count is too small for a network; give it in full, or with a unit, as in 4.1 G"
            )
        if ops and not precision:
            raise row.error("a model that is given by its counts needs a precision; fill a column precision")
        if not ops:
            graph = _load_graph(row, model, graphs)
            ops, weights, batch = 2 * graph.macs / graph.batch, graph.weights, graph.batch
            model, precision = _builtin_name(model) or model, precision or main_precision(graph)
        measurements.append(
            Measurement(
                line=row.line,
                device=text["device"],
                model=model,
                precision=parse_precision(row, precision),
                ops=ops,
                weights=weights,
                inputs=_input_count(row, columns["batch"], batch) if "batch" in columns else batch,
                seconds=given["latency"],
                inputs_per_second=given["throughput"],
                watts=given["power"],
            )
        )
    return measurements, [f"these columns were not read: {', '.join(unused)}"] if unused else []


def read_numbers(
    rows: Sequence[Row], column: str, units: Mapping[str, float], unit: str = ""
) -> list[float | None]:
    """Reads a column of positive numbers, with None for an empty cell. A cell's unit overrides `unit`."""
    filled = [row for row in rows if column and plain_name(row.text(column)) not in ("", "na", "nan", "nm")]
    figures = {}
    for row, (number, cell_unit) in zip(filled, read_decimals(filled, column) if filled else (), strict=True):
        scale = units.get(_unit_name(cell_unit) or unit)
        if scale is None:
            known = ", ".join(list(filter(None, units))[:7]).replace("pers", "/s")
            raise row.error(f"{column} has no known unit; put one in the header or the cell: {known}")
        if not 1e-12 <= number * scale <= 1e18:
            raise row.error(f"{column} is {row.text(column)!r}; give a figure above 0, or leave it empty")
        figures[row.line] = number * scale
    return [figures.get(row.line) for row in rows]


def _unit_name(unit: str) -> str:
    """Normalizes a unit. A slash becomes "per", so that `m/s` is not taken for `ms`."""
    return plain_name(unit.replace("/", "per"))


def parse_precision(row: Row, text: str, choices: Sequence[str] = ARITHMETICS) -> str:
    """Returns the choice that a cell of the row names, in any usual spelling."""
    if (name := _PRECISION_SPELLINGS.get(plain_name(text), "")) not in choices:
        raise row.error(f"the precision is {text[:40]!r}; choose from {', '.join(choices)}")
    return name


def _input_count(row: Row, column: str, default: int | None = None) -> int:
    inputs = row.integer(column, default)
    if not 1 <= inputs <= 10**9:
        raise row.error(f"{column} is {inputs}; give 1 or more, up to a billion")
    return inputs


def header_meaning(header: str) -> tuple[str, str] | None:
    """Returns the quantity that a header names and its unit, or None for an unknown header."""
    plain = plain_name(header)
    if plain == "tops" or re.search(r"(op|mac)s?[\W_]*/_?s(ec\w*)?\b", header):  # a rate, not a count
        return None
    for key, names in _TEXT_COLUMNS.items():
        if re.fullmatch(names, plain):
            return key, ""
    for key, (names, units) in _QUANTITIES.items():
        unit = "|".join(units)
        if match := re.fullmatch(f"({unit})?(?:{names})(?:in)?({unit})?", plain):
            return key, match[1] or match[2] or ""
    return ("latency", plain) if plain in SECONDS_PER_UNIT and len(plain) > 1 else None


def _builtin_name(model: str) -> str | None:
    return next((name for name in BUILTIN_NAMES if plain_name(name) == plain_name(model)), None)


def _load_graph(row: Row, model: str, graphs: dict[str, Graph]) -> Graph:
    """Loads a row's model, and looks for its file beside the CSV file first."""
    name = _builtin_name(model) or model
    if name not in graphs:
        if len(graphs) == _MAX_MODELS:
            raise row.error(
                f"the limit is {_MAX_MODELS} models; give their macs and weights, or split the file"
            )
        beside_csv = row.path.parent / name
        try:
            graph = load_model(beside_csv if Path(name).suffix and os.path.exists(beside_csv) else name)  # noqa: PTH110
        except InputError as error:
            raise row.error(f"{error}; or give its counts, in columns macs and weights") from None
        if graph.uncounted or not graph.macs:
            raise row.error(f"not all of {model}'s work can be counted; give it in columns macs and weights")
        graphs[name] = graph
    return graphs[name]


def _is_qutibench_header(names: Collection[str]) -> bool:
    return set(map(_qutibench_name, names)) >= _QUTIBENCH_REQUIRED


def _qutibench_measurements(rows: Sequence[Row]) -> tuple[list[Measurement], list[str]]:
    rows = rename_columns(rows, _qutibench_name)
    figures = {
        field: read_numbers(rows, column, {"": unit}) for field, (column, unit) in _QUTIBENCH_FIGURES.items()
    }
    kept_percents = read_numbers(rows, "pruning_factor", {"": 1})
    measurements = []
    for index, (row, (batch_gop, _)) in enumerate(zip(rows, read_decimals(rows, "gops"), strict=True)):
        given = {field: column[index] for field, column in figures.items()}
        if not (given["seconds"] or given["inputs_per_second"]):
            raise row.error("it has neither lat-comp nor fps-comp; give one, or remove the row")
        if max(given["top1"] or 0, given["top5"] or 0) > 1:
            raise row.error("an accuracy is over 100%; correct it, or leave it empty")
        inputs = _input_count(row, _QUTIBENCH_INPUTS)
        # GOPS is the exact work of all the inputs, or 0. nn_total_operations is rounded, or a placeholder.
        gop = batch_gop / inputs or read_numbers([row], "nn_total_operations", {"": 1})[0]
        if gop is None or not 0 < gop < 1e9:
            raise row.error("GOPS must be the work of all its inputs, in billions of operations")
        network, percent, device = row.text("nn_topology"), kept_percents[index] or 100, row.text("hwtype")
        million_weights = _QUTIBENCH_WEIGHTS.get(plain_name(network), {}).get(percent)
        kind = device.lower()
        measurements.append(
            Measurement(
                line=row.line,
                device=device,
                model=network if percent == 100 else f"{network} {percent:g}%",
                precision=parse_precision(row, row.text("datatype") or row.text("precision")),
                ops=round(gop * 1e9),
                weights=million_weights and million_weights * 1e6,
                inputs=inputs,
                counted_as="threads" if "dpu" in kind else "stream" if "finn" in kind else "batch",
                **given,
            )
        )
    return measurements, [_QUTIBENCH_NOTE]


def _qutibench_name(column: str) -> str:
    """Returns a column's standard name, ignoring underscores: PRUNINGFACTOR gives pruning_factor."""
    return _QUTIBENCH_COLUMNS.get(plain_name(column), column)
