"""Reads arrays from NumPy's .npz and .npy files, and from IDX files (MNIST's format). Nothing is unpickled.

An IDX file has two zero bytes, a type, a rank, big-endian sizes and then the values. It may be gzipped.
"""

import gzip
import io
import math
import re
import struct
import warnings
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import IO, BinaryIO

import numpy as np
from numpy.lib import format as npy

from tierbench.errors import InputError
from tierbench.reading import open_input
from tierbench_kernels.precision import Array

MAX_NUMPY_BYTES = 2**31  # once decompressed
MAX_ARRAYS = 1000
_ZIP_MAGIC, _NPY_MAGIC = b"PK", b"\x93NUMPY"
_LABEL_NAMES = ("y", "labels", "label")
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # zipfile unpacks others with no size limit
# RuntimeError is listed because zipfile raises it for a file that needs a password.
_DAMAGED_FILE_ERRORS = (
    ValueError,
    EOFError,
    RuntimeError,
    SyntaxError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
)
MAX_IDX_BYTES = 2**30  # once decompressed
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"


def is_numpy(head: bytes) -> bool:
    return head.startswith((_ZIP_MAGIC, _NPY_MAGIC))


def read_arrays(path: Path) -> dict[str, Array]:
    """Reads a NumPy file's arrays, by name. The single array of a .npy file is called x."""
    with open_input(path, "a NumPy file", MAX_NUMPY_BYTES) as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy warns about unusual headers
        try:
            return _read_npy_or_npz(path, file)
        except InputError:
            raise
        except _DAMAGED_FILE_ERRORS:
            raise InputError(f"{path}: damaged or cut short; save it again with numpy.savez") from None


def pop_labels(arrays: dict[str, Array]) -> Array | None:
    name = next((name for wanted in _LABEL_NAMES for name in arrays if name.lower() == wanted), None)
    return None if name is None else arrays.pop(name)


def _read_npy_or_npz(path: Path, file: BinaryIO) -> dict[str, Array]:
    is_npy = file.read(len(_NPY_MAGIC)) == _NPY_MAGIC
    file.seek(0)
    if is_npy:
        return {"x": _read_npy(path, file, path.stat().st_size)}
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        if not members:
            raise InputError(f"{path}: this archive holds no NumPy arrays; unpack it and give the folder")
        if len(members) > MAX_ARRAYS:
            raise InputError(f"{path}: the limit is {MAX_ARRAYS:,} arrays; stack the inputs in one, called x")
        if any(member.compress_type not in _ZIP_METHODS for member in members):
            raise InputError(f"{path}: NumPy did not compress it; save it again with numpy.savez")
        if (size_bytes := sum(member.file_size for member in members)) > MAX_NUMPY_BYTES:
            raise InputError(
                f"{path}: it unpacks to {size_bytes:,} bytes, and the limit is {MAX_NUMPY_BYTES:,}"
            )
        for member in members:
            with archive.open(member) as content:
                arrays[member.filename[:-4]] = _read_npy(path, content, member.file_size)
    return arrays


def _read_npy(path: Path, file: IO[bytes], size_bytes: int) -> Array:
    """Reads one .npy array. Its header is checked first, as NumPy allocates whatever size that states."""
    is_version_1 = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise InputError(
            f"{path}: it holds Python objects, which are never unpickled; save arrays of numbers"
        )
    if max((math.prod(shape) * dtype.itemsize, *map(abs, shape))) > max(size_bytes, 2**16):
        raise EOFError
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def is_idx(head: bytes) -> bool:
    """Whether a file's first bytes are IDX or gzip. Names can mislead, as browsers unpack but keep `.gz`."""
    return head.startswith(_GZIP_MAGIC) or _is_idx_magic(head)


def read_idx(path: Path) -> Array:
    with open_input(path, "an IDX file", MAX_IDX_BYTES) as file:
        is_gzip = file.read(2) == _GZIP_MAGIC
        file.seek(0)
        assert isinstance(file, io.BufferedIOBase)
        try:
            return _parse_idx(path, gzip.GzipFile(fileobj=file) if is_gzip else file)
        except (EOFError, struct.error, zlib.error, gzip.BadGzipFile):
            raise InputError(f"{path}: the file is damaged or cut short; download it again") from None


def labels_beside(images: Path) -> Path | None:
    """Finds an IDX file's labels, as t10k-labels-idx1-ubyte for t10k-images-idx3-ubyte, gzipped or not."""
    wanted = re.sub(r"idx\d", "idx1", _normalized_name(images).replace("images", "labels"))
    if "labels" not in wanted or wanted == _normalized_name(images):
        return None
    beside = sorted(images.parent.iterdir())
    return next((path for path in beside if _normalized_name(path) == wanted and path.is_file()), None)


def images_in(folder: Path) -> Path | None:
    """Finds a folder's IDX file of images, if any. If there are several, it chooses the test set."""
    found = {
        _normalized_name(path): path
        for path in sorted(folder.iterdir())
        if re.fullmatch(r"(?!-).*images-idx\d-ubyte", _normalized_name(path)) and path.is_file()
    }
    names = [name for name in found if re.search("t10k|test", name)] or list(found)
    if len(names) > 1:
        raise InputError(f"{folder}: it has {len(names)} IDX files of images; give the path of one")
    return found[names[0]] if names else None


def _normalized_name(path: Path) -> str:
    return path.name.lower().removesuffix(".gz").replace(".", "-")


def _is_idx_magic(head: bytes) -> bool:
    return len(head) >= 4 and head[:2] == b"\0\0" and head[2] in _IDX_TYPES and 1 <= head[3] <= 8


def _parse_idx(path: Path, file: io.BufferedIOBase) -> Array:
    magic = file.read(4)
    if not _is_idx_magic(magic):
        raise InputError(f"{path}: not an IDX file; if it is an archive, unpack it and give what is inside")
    dtype = np.dtype(_IDX_TYPES[magic[2]])
    shape = struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
    size_bytes = math.prod(shape) * dtype.itemsize
    if not 0 < size_bytes <= MAX_IDX_BYTES:
        raise InputError(
            f"{path}: its header states {size_bytes:,} bytes; an IDX file may hold 1 to {MAX_IDX_BYTES:,}"
        )
    content = file.read(size_bytes + 1)  # reading past the end makes gzip test its checksum
    if len(content) != size_bytes:
        raise EOFError
    return np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
