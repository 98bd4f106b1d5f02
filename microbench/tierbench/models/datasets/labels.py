"""Reads class labels from an array, a list or a CSV table, and matches them to the images of a folder."""

import os
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import numpy as np

from tierbench.errors import InputError
from tierbench.models.datasets import array_files
from tierbench.reading import open_input, read_text
from tierbench.table import MAX_FILE_BYTES, MAX_LINES, Row, read_table
from tierbench_kernels.precision import Array

_LABEL_COLUMNS = ("label", "labels", "class_id", "class_index", "class", "target", "category", "y")
_FILE_COLUMNS = ("file", "filename", "file_name", "path", "image", "image_id", "image_name", "id")
_FILE_NAME = re.compile(r".+\.[A-Za-z]{3,4}")
_LINE = re.compile(
    r'(?:"?(?P<file>[^"]*?\.[A-Za-z]{3,4})"?[\s,;|]+)?"?(?P<label>-?\d{1,9})"?[\s,;|]*', re.ASCII
)
_NUMBER = re.compile(r"'?[+-]?\d[\d.,eE+]*")
_MAX_LABEL = 2**31
MAX_INPUTS = 2**24
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
MAX_ENTRIES = 200_000
_LABEL_FILES = ("labels.csv", "labels.tsv", "labels.txt")
_SYSTEM_FILES = ("__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini")


@dataclass(frozen=True, eq=False)
class Labels:
    source: str  # names the labels in errors
    values: Array  # int64
    classes: tuple[str, ...] | None = None  # the class names in sorted order, if the labels were names
    files: tuple[str, ...] | None = None  # each label's image, if the labels name their files

    def check(self, outputs: int) -> None:
        """Raises InputError unless these labels fit a model with `outputs` classes."""
        if self.classes is not None and len(self.classes) != outputs:
            shown = ", ".join(map(repr, self.classes[:3])) + (", ..." if len(self.classes) > 3 else "")
            raise InputError(
                f"{self.source}: it names {len(self.classes):,} classes ({shown}), but the model has "
                f"{outputs:,}; name each class by the number of its output"
            )
        low, high = self.values.min(), self.values.max()
        if low < 0 or high >= outputs:
            raise InputError(
                f"{self.source}: the labels range from {low} to {high}, but the model has {outputs:,} "
                f"classes; give labels from 0 to {outputs - 1}"
            )


def read_labels(path: Path) -> Labels:
    with open_input(path, "a file of labels", array_files.MAX_IDX_BYTES) as file:
        head = file.read(8)
    if array_files.is_idx(head):
        return array_labels(str(path), array_files.read_idx(path))
    if not array_files.is_numpy(head) or path.suffix.lower() in (".xlsx", ".ods"):
        return _read_list(path) or _read_table(path)
    arrays = array_files.read_arrays(path)
    values = arrays.popitem()[1] if len(arrays) == 1 else array_files.pop_labels(arrays)
    if values is None:
        raise InputError(f"{path}: none of its arrays is called y; save the labels under that name")
    return array_labels(str(path), values)


def array_labels(source: str, values: Array) -> Labels:
    """Converts a vector, a column or one-hot rows to labels."""
    if values.ndim and len(values) > MAX_INPUTS:
        raise InputError(f"{source}: the limit is {MAX_INPUTS:,} labels; give a part of the data")
    if values.dtype.kind in "biuf" and values.ndim == 2 and values.size:
        if values.shape[1] == 1:
            values = values[:, 0]
        elif ((values == 1).sum(1) == 1).all() and np.count_nonzero(values) == len(values):
            values = values.argmax(1)
    if values.dtype.kind in "biuf" and values.ndim == 1:
        numbers = values.astype(np.float64)
        if ((numbers == numbers.round()) & (abs(numbers) < _MAX_LABEL)).all():
            return Labels(source, numbers.astype(np.int64))
    raise InputError(
        f"{source}: the labels are {values.dtype} of shape {values.shape}; give a whole number per input"
    )


def named_labels(source: str, names: Sequence[str], all_names: Collection[str]) -> Labels:
    """Numbers the classes in the sorted order of `all_names`, unless their names are all numbers already."""
    if all(name.isdecimal() and len(name) < 10 for name in all_names):
        return Labels(source, np.array([int(name) for name in names], np.int64))
    classes = tuple(sorted(all_names))
    numbers = {name: number for number, name in enumerate(classes)}
    return Labels(source, np.array([numbers[name] for name in names], np.int64), classes)


def _read_list(path: Path) -> Labels | None:
    """Reads headerless lines of `LABEL` or `FILE LABEL`, like ImageNet's. Returns None for other text."""
    text = read_text(path, "a CSV file or a list", MAX_FILE_BYTES)
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{path}: the limit is {MAX_LINES:,} lines; give a part of the data")
    matches = []
    for line in map(str.strip, text.split("\n")):
        if line and not line.startswith("# "):
            if len(line) > 1000 or not (match := _LINE.fullmatch(line)):
                return None
            matches.append(match)
    if len({match["file"] is None for match in matches}) != 1:
        return None
    values = np.array([int(match["label"]) for match in matches], np.int64)
    files = tuple(match["file"] for match in matches) if matches[0]["file"] else None
    return Labels(str(path), values, files=files)


def _read_table(path: Path) -> Labels:
    rows = read_table(
        path,
        lambda names: any(name in names for name in _LABEL_COLUMNS),
        "the columns `file` and `label`, unless every line is `FILE NUMBER` or just `NUMBER`",
    )
    label = _first_present_column(rows[0], _LABEL_COLUMNS)
    with_suffix = [
        name for name, text in rows[0].cells.items() if name != label and _FILE_NAME.fullmatch(text)
    ]
    file = _first_present_column(rows[0], [*with_suffix, *_FILE_COLUMNS])
    assert label is not None
    for row in rows:
        for column in (label, file):
            if column and not row.text(column):
                raise row.error(f"{column} is empty; fill it in, or remove the row")
    names = [row.text(label) for row in rows]
    # Mostly numbers, so treat any other label as a typo.
    if 2 * sum(bool(_NUMBER.fullmatch(name)) for name in names) > len(names):
        labels = array_labels(str(path), np.array([row.integer(label) for row in rows], np.float64))
    else:
        _check_spellings(rows, label)
        labels = named_labels(str(path), names, set(names))
    return replace(labels, files=tuple(row.text(file) for row in rows)) if file else labels


def _check_spellings(rows: Sequence[Row], column: str) -> None:
    """Refuses class names that differ only in case or a final dot. Single letters may differ in case."""
    first_rows: dict[str, Row] = {}
    for row in rows:
        name = row.text(column)
        first = first_rows.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), row)
        if len(name) > 1 and name != first.text(column):
            raise row.error(
                f"{name[:40]!r} and line {first.line}'s {first.text(column)[:40]!r} may be one class or two; "
                "spell them alike, or give each class its number"
            )


def _first_present_column(row: Row, names: Sequence[str]) -> str | None:
    return next((name for name in names if name in row.columns), None)


def read_folder(folder: Path, labels: Path | None) -> tuple[list[Path], Labels | None, list[str]]:
    """Returns a folder's images, their labels (from subfolders or a file), and notes on how they matched."""
    files = files_in(folder)
    images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    if not images:
        raise InputError(
            f"{folder}: found no IDX file, and no image that ends in {', '.join(IMAGE_SUFFIXES)}"
        )
    in_subfolders = [image for image in images if len(image.parts) > 1]
    has_class_folders = labels is None and len({image.parts[0] for image in in_subfolders}) > 1
    if labels is None and not has_class_folders:
        labels = next((folder / file for file in files if str(file).lower() in _LABEL_FILES), None)

    loaded_labels, notes = None, []
    if has_class_folders:
        # An empty subfolder is a class too: leaving it out would shift the numbers of those after it.
        classes = [path.name for path in folder.iterdir() if path.is_dir() and not _is_hidden(path.name)]
        images = in_subfolders
        loaded_labels = named_labels(str(folder), [image.parts[0] for image in images], classes)
    elif labels is not None:
        loaded_labels = read_labels(labels)
        if loaded_labels.files is not None:
            rows = _match_rows_to_images(loaded_labels.source, loaded_labels.files, images)
            loaded_labels = replace(loaded_labels, values=loaded_labels.values[rows])
        else:
            notes.append("labels taken in the order of the files' names")
    if loaded_labels is not None and loaded_labels.classes is not None:
        notes.append("classes numbered in the sorted order of their names")
    if left_out := len(set(files) - set(images) - {file for file in files if folder / file == labels}):
        notes.append(f"other files left out: {left_out:,}")
    return [folder / image for image in images], loaded_labels, notes


def files_in(folder: Path) -> list[Path]:
    """Lists every non-hidden file at any depth, relative to the folder, with 2.png before 10.png."""

    def fail(error: OSError) -> None:
        raise error

    files: list[Path] = []
    seen, entries = set(), 0
    for parent, subfolders, names in os.walk(folder, onerror=fail, followlinks=True):
        entries += len(subfolders) + len(names)
        if entries > MAX_ENTRIES:
            raise InputError(
                f"{folder}: the limit is {MAX_ENTRIES:,} files; give a folder with a part of them"
            )
        seen.add(Path(parent).resolve())  # links may form a loop
        subfolders[:] = sorted(
            name for name in subfolders if not _is_hidden(name) and Path(parent, name).resolve() not in seen
        )
        relative = Path(parent).relative_to(folder)
        files += [relative / name for name in names if not _is_hidden(name)]
    return sorted(files, key=lambda file: (re.sub(r"\d+", lambda m: m[0].zfill(20), file.as_posix()), file))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


def _match_rows_to_images(source: str, names: Sequence[str], images: Sequence[Path]) -> list[int]:
    """Returns the row that names each image: by its path, or failing that by its file name or stem."""
    images_by_spelling: dict[str, list[Path]] = {}
    for image in images:
        for spelling in {image.as_posix(), image.name, image.stem}:
            images_by_spelling.setdefault(_normalized_path(spelling), []).append(image)
    rows: dict[Path, int] = {}
    for row, name in enumerate(names):
        path = PurePosixPath(_normalized_path(name))
        tails = ("/".join(path.parts[start:]) for start in range(len(path.parts)))
        candidates = next((images_by_spelling[tail] for tail in tails if tail in images_by_spelling), [])
        candidates = [image for image in candidates if image.as_posix() == name] or candidates
        if len(candidates) != 1:
            cause = (
                "could be any of several images; give its path" if candidates else "is not among the images"
            )
            raise InputError(f"{source}: {name!r} {cause}")
        if rows.setdefault(candidates[0], row) != row:
            raise InputError(f"{source}: {name!r} is listed twice; keep one")
    if missing := [image for image in images if image not in rows]:
        raise InputError(
            f"{source} has {len(rows):,} labels for {len(images):,} images, and none for "
            f"{missing[0].as_posix()!r}; give one label for each"
        )
    return [rows[image] for image in images]


def _normalized_path(name: str) -> str:
    """Normalizes case, slashes, accents and spaces, so that paths from Windows and macOS compare equal."""
    return " ".join(unicodedata.normalize("NFC", name).replace("\\", "/").casefold().split())
