"""NumPy's .npz and .npy files. Nothing in them is ever unpickled."""

import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO

import numpy as np

from tierbench.errors import InputError
from tierbench.reading import open_input
from tierbench_kernels.precision import Array

MAX_BYTES = 2**31  # once decompressed
_ZIP, _NPY = b"PK", b"\x93NUMPY"
_LABEL_NAMES = ("y", "labels", "label")
# A header can ask for any amount of memory, and zipfile raises RuntimeError for a password.
_DAMAGE = (ValueError, EOFError, MemoryError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error)


def is_numpy(head: bytes) -> bool:
    return head.startswith((_ZIP, _NPY))


def read_arrays(path: Path) -> dict[str, Array]:
    """By name. The one array of a .npy file is called x."""
    with open_input(path, "a NumPy file", MAX_BYTES) as file:
        try:
            return _arrays(path, file)
        except InputError:
            raise
        except _DAMAGE as error:
            if "allow_pickle" in str(error):
                raise InputError(
                    f"{path}: it holds Python objects, which are never unpickled; save arrays of numbers"
                ) from None
            raise InputError(f"{path}: damaged or cut short; save it again with numpy.savez") from None


def pop_labels(arrays: dict[str, Array]) -> Array | None:
    name = next((name for wanted in _LABEL_NAMES for name in arrays if name.lower() == wanted), None)
    return None if name is None else arrays.pop(name)


def _arrays(path: Path, file: BinaryIO) -> dict[str, Array]:
    single = file.read(len(_NPY)) == _NPY
    file.seek(0)
    if single:
        return {"x": np.lib.format.read_array(file, allow_pickle=False)}
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        if not members:
            raise InputError(f"{path}: this archive holds no NumPy arrays; unpack it and give the folder")
        if (size_bytes := sum(member.file_size for member in members)) > MAX_BYTES:
            raise InputError(f"{path}: it unpacks to {size_bytes:,} bytes, and the limit is {MAX_BYTES:,}")
        for member in members:
            with archive.open(member) as content:
                arrays[member.filename[:-4]] = np.lib.format.read_array(content, allow_pickle=False)
    return arrays
