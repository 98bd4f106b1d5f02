"""Trains the models that tierbench ships, and writes them with their test images.

    python training/train.py [--data FOLDER] [--checkpoints FOLDER] [--output FOLDER]

It needs the `torch` extra, and Fashion-MNIST's four IDX files (Debian: dataset-fashion-mnist).
"""

import argparse
import gzip
import struct
from pathlib import Path

import onnx
import torch
from classifiers import cnn, mlp
from export import export, export_int8
from fitting import fit

from tierbench.models import trained
from tierbench.models.datasets.array_files import read_idx
from tierbench_kernels.precision import Array

# Kind, width and epochs. The epochs were set by what they cost, before any network was scored.
_NETWORKS = ((mlp, 64, 8), (mlp, 256, 8), (cnn, 32, 5), (cnn, 64, 2))
_CALIBRATION_IMAGES = 1000
_TEST_IMAGES = 2000


def write_models(data: Path, checkpoints: Path, output: Path) -> None:
    images = read_idx(data / "train-images-idx3-ubyte.gz")
    labels = torch.tensor(read_idx(data / "train-labels-idx1-ubyte.gz")).long()
    for build, width, epochs in _NETWORKS:
        stem = f"{trained.FAMILY}-{build.__name__}-{width}"
        for precision in ("binary", "ternary", "fp32"):
            print(f"{stem}-{precision}", flush=True)
            torch.manual_seed(0)
            blocks = build(width, precision)
            network, checkpoint = torch.nn.Sequential(*blocks), checkpoints / f"{stem}-{precision}.pt"
            if checkpoint.exists():
                network.load_state_dict(torch.load(checkpoint, weights_only=True))
            else:
                fit(blocks, torch.tensor(images).unsqueeze(1), labels, epochs)
                torch.save(network.state_dict(), checkpoint)
            _save(export(blocks), output / f"{stem}-{precision}.onnx")
            if precision == "fp32":
                _save(export_int8(blocks, images[:_CALIBRATION_IMAGES]), output / f"{stem}-int8.onnx")


def write_test_data(data: Path, output: Path) -> None:
    for source, target in (("images-idx3", trained.TEST_IMAGES), ("labels-idx1", trained.TEST_LABELS)):
        _write_idx(read_idx(data / f"t10k-{source}-ubyte.gz")[:_TEST_IMAGES], output / target.name)


def _save(model: onnx.ModelProto, path: Path) -> None:
    model.graph.name = path.stem
    model.doc_string = "Trained on Fashion-MNIST (Zalando SE, MIT licence). The input is pixel / 255."
    onnx.save(model, path)


def _write_idx(values: Array, path: Path) -> None:
    header = struct.pack(f">HBB{values.ndim}I", 0, 0x08, values.ndim, *values.shape)
    path.write_bytes(gzip.compress(header + values.tobytes(), mtime=0))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the models that tierbench ships.")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument(
        "--checkpoints",
        type=Path,
        default=Path("build/training"),
        help="a network found here is exported without being trained again",
    )
    parser.add_argument("--output", type=Path, default=trained.FOLDER)
    options = parser.parse_args()
    for folder in (options.checkpoints, options.output):
        folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # the order of additions, and so the result, depends on it
    write_test_data(options.data, options.output)
    write_models(options.data, options.checkpoints, options.output)


if __name__ == "__main__":
    main()
