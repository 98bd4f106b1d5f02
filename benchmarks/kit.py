"""Times a kit on OpenVINO without tierbench, as a vendor would, and judges the imported profile."""

import argparse
import csv
import importlib.metadata
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import venv
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

import tierbench
from architectures import architectures
from prediction_sets import PACKAGED
from tables import table
from tierbench.features.calibrate.kit import MANIFEST, TIMINGS, array_file, model_file
from tierbench.models.feeds import generated_inputs
from tierbench.models.spec import ModelSpec
from tierbench.results.costs import CostModel
from tierbench.roofline.costs import estimate

MEDIAN_ERROR = 0.10
LISTED, FRESH = "listed networks", "fresh architectures"


def vendor_python(folder: Path) -> Path:
    """Of an environment with only OpenVINO and NumPy, in the versions that are installed here."""
    python = folder / "bin" / "python"
    if not python.exists():
        venv.create(folder, with_pip=True)
    wanted = [f"{name}=={importlib.metadata.version(name)}" for name in ("openvino", "numpy")]
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-deps", *wanted], check=True)
    if not subprocess.run(
        [python, "-I", "-c", "import tierbench"], capture_output=True, check=False
    ).returncode:
        sys.exit(f"{folder} can import tierbench; name a new folder")
    return python


def judged_files(folder: Path, seed: int, fresh: int) -> dict[str, dict[str, Path]]:
    """By set and name. The listed networks are those that come with the onnx package."""
    drawn = {}
    for name, network in architectures(seed, fresh, with_encoders=True).items():
        model = network.model(seed)
        for value in (*model.graph.input, *model.graph.output):
            value.type.tensor_type.shape.dim[0].dim_value = 1
        drawn[name] = folder / f"{name}.onnx"
        onnx.save(model, drawn[name])
    return {LISTED: {path.stem: path for path in PACKAGED}, FRESH: drawn}


def time_beside(kit: Path, files: Mapping[str, Path], command: Sequence[str]) -> dict[str, float]:
    """The seconds of the files, which join the kit's rounds and leave it again, so that no fit sees them."""
    sent = (kit / MANIFEST).read_bytes()
    manifest = json.loads(sent)
    for name, path in files.items():
        shutil.copyfile(path, kit / model_file(name))
        graph = (spec := ModelSpec(str(path))).graph()
        for number, values in enumerate(generated_inputs(spec)):
            np.save(kit / array_file("inputs", name, number), values)
        inputs = [value.name for value in graph.inputs]
        case = {"name": name, "inputs": inputs, "outputs": [], "memory_bytes": 12 * graph.weights}
        manifest["cases"].append(case)
    (kit / MANIFEST).write_text(json.dumps(manifest))
    subprocess.run(command, check=True, stdout=sys.stderr)
    (kit / MANIFEST).write_bytes(sent)

    rows = list(csv.reader((kit / TIMINGS).read_text().splitlines()))
    with (kit / TIMINGS).open("w", newline="") as sheet:
        csv.writer(sheet).writerows(row for row in rows if row[0] not in files)
    for name in files:
        for path in kit.glob(f"*/{name}.*"):
            path.unlink()
    return {name: float(latency) / 1e3 for name, latency, *_ in rows if name in files and latency}


def report(title: str, files: Mapping[str, Path], seconds: Mapping[str, float], costs: CostModel) -> float:
    """Prints each error, and gives their median. A network without both times counts as a miss."""
    rows, errors = [], []
    for name, path in files.items():
        found, measured = estimate(ModelSpec(str(path)).graph(), costs), seconds.get(name)
        if not (found.estimate_seconds and measured):
            errors.append(float("inf"))
            rows.append([name, "", "", "unknown", ""])
            continue
        errors.append(found.estimate_seconds / measured - 1)
        low, high = found.interval_seconds or (0, 0)
        times = (f"{1e3 * each:.3g} ms" for each in (measured, found.estimate_seconds))
        rows.append([name, *times, f"{errors[-1]:+.1%}", "yes" if low <= measured <= high else "no"])
    median = statistics.median(map(abs, errors))
    head = ("network", "measured", "estimate", "error", "in its interval")
    print(f"### {title}\n\n{table(head, rows)}\n\nMedian error: {median:.1%}.\n")
    return median


def judge(folder: Path, arguments: argparse.Namespace) -> bool:
    kit, kept = folder / "kit", folder / "measured.json"
    sets = judged_files(folder, arguments.seed, arguments.fresh)
    if not kept.exists():
        python = vendor_python(arguments.venv or folder / "venv")
        tierbench.calibrate(kit=kit, seed=arguments.seed)
        # One group, so that the judged networks and the kit's meet the same slow spells.
        options = f"--sdk openvino --threads 1 --seconds {arguments.seconds} --memory-mb 100000".split()
        command = [str(python), "-I", str(kit / "time_kit.py"), *options]
        kept.write_text(json.dumps(time_beside(kit, sets[LISTED] | sets[FRESH], command)))
    profile = tierbench.import_(kit, output=folder / "profile.json")
    (costs,) = profile.cost_models
    seconds = json.loads(kept.read_text())
    medians = {title: report(title, files, seconds, costs) for title, files in sets.items() if files}
    megabytes = json.loads((kit / MANIFEST).read_bytes())["size_bytes"] / 1e6
    print(f"- The kit takes {megabytes:.0f} MB, and {costs.observations} of its networks were fitted.")
    print(f"- Held out of the fit, their median error was {costs.median_error or float('nan'):.1%}.")
    print(*(f"- {warning}\n" for warning in profile.warnings), sep="", end="")
    met = medians[LISTED] <= MEDIAN_ERROR
    print(
        f"\nTarget, a median of at most {MEDIAN_ERROR:.0%} on the {LISTED}: {'met' if met else '**missed**'}."
    )
    return met


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--folder", type=Path, help="keeps the kit and the times; those there are fitted again"
    )
    parser.add_argument("--venv", type=Path, help="where the vendor's environment is, or is to be made")
    parser.add_argument("--seconds", type=float, default=120, help="of timing")
    parser.add_argument("--seed", type=int, default=0, help="of the kit and the fresh architectures")
    parser.add_argument("--fresh", type=int, default=14, metavar="COUNT", help="how many of those")
    arguments = parser.parse_args(argv)
    with tempfile.TemporaryDirectory(prefix="tierbench-") as scratch:
        folder = arguments.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        return int(not judge(folder, arguments))


if __name__ == "__main__":
    sys.exit(main())
