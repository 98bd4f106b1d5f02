"""The names of a kit's files, and readers for its manifest and outputs that never leave its folder."""

import hashlib
import os
from collections import Counter
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from tierbench.errors import InputError
from tierbench.reading import open_input, read_json
from tierbench.results.costs import Kit
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import Shape

MANIFEST, TIMINGS, ABOUT = "kit.json", "timings.csv", "about.csv"
FOLDERS = ("models", "inputs", "outputs")
_MAX_MANIFEST_BYTES = 2**24
_MAX_MODEL_BYTES = 2**31


def model_file(case: str) -> str:
    return f"models/{case}.onnx"


def array_file(folder: str, case: str, number: int) -> str:
    return f"{folder}/{case}.{number}.npy"


def inside(folder: Path, name: str) -> Path:
    """Returns the path of a kit's file. A returned kit is untrusted, so a link that leads out is refused."""
    if not Path(os.path.realpath(folder / name)).is_relative_to(os.path.realpath(folder)):
        raise InputError(f"{folder / name}: is a link that leads out of the kit; put the file itself there")
    return folder / name


def sheet(folder: Path, name: str) -> Path:
    """Finds a file at the top of the kit, even if its name came back in capitals."""
    spellings = (path.name for path in sorted(folder.glob("*")) if path.name.lower() == name)
    return inside(folder, name if os.path.lexists(folder / name) else next(spellings, name))


def read_manifest(folder: Path) -> Kit:
    path = sheet(folder, MANIFEST)
    if not os.path.lexists(path):
        raise InputError(
            f"{folder}: has no {MANIFEST}; give a CSV file, or the folder that `calibrate --kit` wrote"
        )
    try:
        kit = Kit.model_validate(read_json(path, f"the {MANIFEST} that was sent", _MAX_MANIFEST_BYTES))
    except ValidationError as error:
        first = error.errors()[0]
        cause = " ".join([*map(str, first["loc"]), first["msg"]])
        raise InputError(f"{path}: is damaged ({cause}); put back the one that was sent") from None
    name, count = Counter(case.name for case in kit.cases).most_common(1)[0]
    if count > 1:
        raise InputError(f"{path}: lists {name} twice; put back the one that was sent")
    return kit


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with open_input(path, "an ONNX file", _MAX_MODEL_BYTES) as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def read_output(folder: Path, case: str, number: int, shape: Shape) -> Array:
    """Reads an output by memory map, so nothing is unpickled, or allocated before its shape is checked."""
    name = array_file("outputs", case, number)
    path = inside(folder, name)
    if not os.path.isfile(path):  # noqa: PTH113 - unlike Path.is_file, this never raises
        raise InputError(f"{name} is missing")
    try:
        values = np.lib.format.open_memmap(path, mode="r")
    except Exception:  # NumPy's parser of headers raises errors of many kinds
        raise InputError(f"{name} is not a whole .npy file of numbers") from None
    if values.dtype.kind not in "biuf":
        raise InputError(f"{name} does not hold real numbers")
    sides = tuple(side for side in shape if side != 1)
    if values.squeeze().shape not in (sides, (np.prod(shape),)):  # SDKs drop and flatten axes
        raise InputError(f"{name} has shape {values.shape}, not {shape}")
    return np.array(values).reshape(shape)
