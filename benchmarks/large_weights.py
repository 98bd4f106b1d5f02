"""Runs `tierbench network` on an ONNX model with gigabytes of external weights, and prints the peak memory.

The peak is the largest sum of the resident memory of the command and its workers, mapped files included.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import psutil
from onnx import TensorProto, helper

from tables import table

MOST_COPIES = 4  # of the weights: 12 GB for 3 GB
_POLL_SECONDS = 0.02


def save(folder: Path, layers: int, width: int) -> Path:
    """A chain of square fp32 products and ReLUs. Only one layer's weights are ever in memory."""
    generator, nodes, weights = np.random.default_rng(0), [], []
    with (folder / "weights").open("wb") as file:
        for index in range(layers):
            tensor = TensorProto(name=f"w{index}", dims=(width, width), data_type=TensorProto.FLOAT)
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in ("location", "weights"), ("offset", file.tell()), ("length", 4 * width**2):
                tensor.external_data.add(key=key, value=str(value))
            ((generator.random((width, width), np.float32) - 0.5) * (24 / width) ** 0.5).tofile(file)
            weights.append(tensor)
            nodes.append(helper.make_node("MatMul", [f"x{index}", tensor.name], [f"sum{index}"]))
            nodes.append(helper.make_node("Relu", [f"sum{index}"], [f"x{index + 1}"]))
    first, last = (helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, (1, width)) for n in (0, layers))
    graph = helper.make_graph(nodes, "large", [first], [last], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, folder / "large.onnx")
    return folder / "large.onnx"


def run(model: Path, backend: str) -> tuple[dict[str, Any], int]:
    """The network's record, and the peak in bytes."""
    output = model.with_name(f"{backend}.json")
    words = ["network", model, "--backend", backend, "--threads", "1", "--budget", "2", "-o", output]
    process = psutil.Popen([sys.executable, "-m", "tierbench", *map(str, words)], stdout=subprocess.DEVNULL)
    peak_bytes = 0
    while process.poll() is None:
        with suppress(psutil.Error):  # a worker ended meanwhile
            family = (process, *process.children(recursive=True))
            peak_bytes = max(peak_bytes, sum(each.memory_info().rss for each in family))
        time.sleep(_POLL_SECONDS)
    (record,) = (each for each in json.loads(output.read_text())["records"] if each["tier"] == 3)
    return record, peak_bytes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=45)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--backend", action="append", help="by default native")
    given = parser.parse_args()
    weight_bytes, rows, passed = 4 * given.layers * given.width**2, [], True
    with tempfile.TemporaryDirectory() as folder:
        model = save(Path(folder), given.layers, given.width)
        for backend in given.backend or ["native"]:
            record, peak_bytes = run(model, backend)
            passed &= record["status"] == "ok" and peak_bytes <= MOST_COPIES * weight_bytes
            status = ": ".join(filter(None, (record["status"], record.get("reason"))))
            rows.append([backend, status, f"{weight_bytes / 1e9:.2f}", f"{peak_bytes / 1e9:.2f}"])
    print(table(["backend", "status", "weights, GB", "peak, GB"], rows))
    print(f"\n{'Checked' if passed else 'NOT checked'} within {MOST_COPIES} times the size of the weights.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
