"""Holds the datasheet bound and its fit to QuTiBench's published predictions and measurements.

python benchmarks/qutibench.py FOLDER

FOLDER holds the CSV files of github.com/RCL-lab/QutibenchWeb, and derived_gop_per_frame.csv: the operations
that each published prediction assumes, as the columns model and gop_frame.
"""

import argparse
import csv
import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tierbench.features.measurements import read_measurements
from tierbench.results.catalogue import find_device, plain_name
from tierbench.results.datasheets import Datasheet
from tierbench.roofline.datasheet import DatasheetDevice
from tierbench.roofline.device import qutibench_rate


class Outcome(NamedTuple):
    """One configuration, at its best batch size. Rates are inputs a second."""

    device: str
    measured: float
    formula: float
    fitted: float
    worst_factor: float  # the fit's error in latency, at any of its batch sizes
    claimed_factor: float | None


def _rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _network(name: str) -> str:
    """The files spell one network as ResNet50 100%, ResNet-50_100 and ResNet-50."""
    return plain_name(name).removesuffix("100")


def formula_rates(folder: Path) -> Callable[[Datasheet, str, str], float | None]:
    """Gives a function for QuTiBench's formula, on the counts that it published."""
    ops = {
        _network(row["model"].rpartition("-")[0]): float(row["gop_frame"]) * 1e9
        for row in _rows(folder / "derived_gop_per_frame.csv")
    }
    sizes = {
        _network(row[" "]): row for row in _rows(folder / "cnn_topologies_compute_memory_requirements.csv")
    }

    def rate(sheet: Datasheet, network: str, precision: str) -> float | None:
        if (name := _network(network)) not in ops:
            return None
        weight_bytes = ops[name] / float(sizes[name][f"OI ({precision.upper()})"])
        peak = DatasheetDevice(sheet.name, sheet).peak(precision)
        assert peak and sheet.bandwidth
        return qutibench_rate(ops[name], weight_bytes, peak, sheet.bandwidth.value)

    return rate


def predictions(folder: Path) -> list[tuple[str, float, float]]:
    """Each published cell: its platform and column, its figure, and ours by the same formula."""
    rate, cells = formula_rates(folder), []
    for row in _rows(folder / "performance_predictions_imagenet_mnist_cifar.csv"):
        sheet = find_device(row.pop("HWType").rpartition("_")[0])
        for column, published in row.items():
            network, _, precision = column.rpartition("_")
            if float(published):
                ours = rate(sheet, network, precision.lower())
                assert ours, f"{network} has no published counts"
                cells.append((f"{sheet.name} {column}", float(published), ours))
    return cells


def left_out(folder: Path) -> list[Outcome]:
    """Each configuration that QuTiBench predicts, fitted on its platform's others."""
    rate, platforms, outcomes = formula_rates(folder), defaultdict(list), []
    for each in read_measurements(folder / "experimental_data.csv")[0]:
        platforms[each.device].append(each)
    for device, rows in platforms.items():
        sheet = find_device(device)
        target = DatasheetDevice(sheet.name, sheet)
        for case in dict.fromkeys((each.model, each.precision) for each in rows):
            if (formula := rate(sheet, *case)) is None:
                continue
            others = [each for each in rows if (each.model, each.precision) != case and each.weights]
            fit = target.fit([(each.totals, each.batch_seconds) for each in others])
            pairs = [
                (each, target.fitted_seconds(each.totals, fit))
                for each in rows
                if (each.model, each.precision) == case
            ]
            measured = max(each.inputs_per_second or 0 for each, _ in pairs)
            fitted = max(each.inputs / seconds for each, seconds in pairs)
            worst = max(factor(each.batch_seconds, seconds) for each, seconds in pairs)
            outcomes.append(Outcome(sheet.name, measured, formula, fitted, worst, fit.error_factor))
    return outcomes


def factor(one: float, other: float) -> float:
    return max(one / other, other / one)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    cells = predictions(folder)
    odd = [cell for cell in cells if not math.isclose(*cell[1:], rel_tol=1e-3)]
    print(f"QuTiBench's formula gives {len(cells) - len(odd)} of its {len(cells)} predictions within 0.1%")
    for name, published, ours in odd:
        print(f"  {name}: {published:,.0f} published, {ours:,.0f} by the formula")

    outcomes = left_out(folder)
    print(
        f"\nWithin a factor of two of the best measured throughput\n{'':14}{'of':>5}{'formula':>9}{'fit':>5}"
    )
    for device in (*dict.fromkeys(each.device for each in outcomes), "all"):
        own = [each for each in outcomes if device in (each.device, "all")]
        formula = [factor(each.measured, each.formula) for each in own]
        fitted = [factor(each.measured, each.fitted) for each in own]
        print(f"{device:14}{len(own):5}{sum(f <= 2 for f in formula):9}{sum(f <= 2 for f in fitted):5}")
    for name, factors in (("formula", formula), ("fit", fitted)):
        share = statistics.mean(each <= 2 for each in factors)
        print(f"{name}: {share:.0%}, and a median factor of {statistics.median(factors):.2f}")
    held = [each.worst_factor <= each.claimed_factor for each in outcomes if each.claimed_factor]
    print(f"The interval held at every batch size for {sum(held)} of the {len(held)} that had one")


if __name__ == "__main__":
    main()
