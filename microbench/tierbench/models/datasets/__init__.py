"""Loads a model's inputs with their labels, from IDX files, NumPy files or a folder of images."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np

from tierbench.errors import InputError
from tierbench.models import trained
from tierbench.models.datasets import array_files
from tierbench.models.datasets.dataset import Dataset, ReadyArrays, Samples
from tierbench.models.datasets.images import PREPROCESSINGS, ImageArray, ImageFiles
from tierbench.models.datasets.labels import MAX_INPUTS, Labels, array_labels, read_folder, read_labels
from tierbench.models.datasets.model_configs import published_preprocessing
from tierbench.reading import open_input
from tierbench.results.paths import public_parts
from tierbench_kernels.precision import Array

__all__ = ["PREPROCESSINGS", "Dataset", "Part", "load_dataset"]

Part: TypeAlias = Literal["calibration", "held out"]

_MAX_CALIBRATION_INPUTS = 256
_EXPECTED_DATA = f"an IDX file, a .npz or a folder of images, or the name {trained.TEST_DATA}"


def load_dataset(
    data: str | Path,
    labels: str | Path | None = None,
    *,
    preprocessing: str | None = None,
    limit: int | None = None,
    model: str | Path | None = None,
    part: Part | None = None,
) -> Dataset:
    """Opens a data set, or raises InputError. No image is decoded until its batch is needed.

    `labels` is a file that replaces the labels found with the data. `limit` takes a fixed random sample.
    Without `preprocessing`, images get the one in the config files beside `model`, if any. `part` selects one
    side of a fixed split into calibration inputs and held-out inputs.
    """
    if preprocessing is not None and preprocessing not in PREPROCESSINGS:
        raise InputError(f"{preprocessing!r} is not a preprocessing; choose from {', '.join(PREPROCESSINGS)}")
    if limit is not None and limit < 1:
        raise InputError(f"--limit must be 1 or more, not {limit}")
    path = trained.TEST_IMAGES if data == trained.TEST_DATA else Path(data)
    try:
        samples, found = _read_samples_and_labels(
            path, str(data), None if labels is None else Path(labels), preprocessing
        )
        if model is not None and preprocessing is None and isinstance(samples, ImageArray | ImageFiles):
            samples = replace(samples, preprocessing=published_preprocessing(Path(model)))
    except OSError as error:
        raise InputError(f"{error.filename or path}: cannot be read: {error.strerror}") from None
    if samples.count > MAX_INPUTS:
        raise InputError(f"{data}: the limit is {MAX_INPUTS:,} inputs; give a part of the data")
    if found is not None and len(found.values) != samples.count:
        raise InputError(
            f"{found.source} has {len(found.values):,} labels, but {data} has {samples.count:,} inputs; "
            "give one label for each"
        )
    if part and samples.count < 2:
        raise InputError(
            f"{data}: --quantize needs 2 inputs or more, to calibrate on some and score the rest"
        )
    name = trained.TEST_DATA if data == trained.TEST_DATA else public_parts(path.absolute())[-1]
    return Dataset(name, samples, found, _select_indices(samples.count, limit, part))


def _select_indices(count: int, limit: int | None, part: Part | None) -> Array:
    # Data is often sorted by class, so shuffle it. NumPy never changes RandomState's stream.
    order = np.random.RandomState(0).permutation(count)
    if part is None:
        return np.sort(order[:limit])
    # Calibration takes the last inputs, so that a small `limit` picks the same ones with or without `part`.
    reserved = min(_MAX_CALIBRATION_INPUTS, math.ceil(count / 4))
    return np.sort(order[-reserved:] if part == "calibration" else order[:-reserved][:limit])


def _read_samples_and_labels(
    path: Path, source: str, labels: Path | None, preprocessing_name: str | None
) -> tuple[Samples, Labels | None]:
    preprocessing = None if preprocessing_name is None else PREPROCESSINGS[preprocessing_name]
    if path.is_dir():
        if (images := array_files.images_in(path)) is None:
            files, found, notes = read_folder(path, labels)
            return ImageFiles(source, files, preprocessing, notes), found
        path, source = images, str(images)
    with open_input(path, _EXPECTED_DATA, array_files.MAX_NUMPY_BYTES) as file:
        head = file.read(8)
    if array_files.is_numpy(head):
        inputs = array_files.read_arrays(path)
        embedded_labels = array_files.pop_labels(inputs)
        found = None if embedded_labels is None or labels else array_labels(source, embedded_labels)
    elif array_files.is_idx(head):
        inputs, found = {"x": array_files.read_idx(path)}, None
        if inputs["x"].ndim == 1:
            raise InputError(f"{source}: this file holds labels; give the file of images as the data")
        labels = labels or array_files.labels_beside(path)
        if inputs["x"].dtype == np.uint8:
            return ImageArray(source, inputs["x"], preprocessing), read_labels(labels) if labels else None
    else:
        raise InputError(f"{source}: not a known data format; give the path of {_EXPECTED_DATA}")
    found = read_labels(labels) if labels else found
    ready = ReadyArrays(source, inputs)
    if preprocessing is None:
        return ready, found
    first, *others = inputs.values()
    if others or first.dtype != np.uint8:
        raise InputError(
            f"{source}: preprocessing is for uint8 pixels, and this holds model-ready values; leave it out"
        )
    return ImageArray(source, first, preprocessing), found
