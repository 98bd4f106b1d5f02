"""Past a limit (docs/reference/files.md), a reader refuses in a process with little memory and CPU time."""

import gzip
import json
import os
import re
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest

from reader_samples import JSONS, SAMPLES, TOMLS, idx, written
from tierbench.errors import InputError
from tierbench.features.fleet.jobs import data_upload
from tierbench.results import Results

CAPPED = """
import json, pathlib, resource, sys, time
if sys.platform == "linux":  # macOS has no such cap
    resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)
from reader_samples import SAMPLES, InputError
for name, path in json.loads(sys.argv[1]):
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 10, resource.RLIM_INFINITY))
    try:
        SAMPLES[name].read(pathlib.Path(path))
        print("it was read", flush=True)
    except InputError as error:
        print(error, flush=True)
"""


def sparse(path):
    with path.open("wb") as file:
        file.truncate(2**32)


def npy_header(shape, descr="<f4"):
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    return written(np.lib.format.write_array_header_1_0, header)


def zipped(members, method=zipfile.ZIP_DEFLATED, claimed_bytes=None):
    def write(path):
        with zipfile.ZipFile(path, "w", method) as archive:
            for name in members:
                archive.writestr(name, written(np.save, np.zeros(4)))
                archive.getinfo(name).file_size = claimed_bytes or archive.getinfo(name).file_size

    return write


def png(side):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR" + struct.pack(">II5B", side, side, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT" + zlib.compress(bytes(99)))


def expanding(head, mebibytes):
    return lambda path: path.write_bytes(gzip.compress(head) + gzip.compress(bytes(2**20)) * mebibytes)


NESTS = {
    "lists": "a = " + "[" * 60_000,
    "tables": "a = " + "{a=" * 20_000,
    "closed lists": "a = " + "[" * 250 + "]" * 250,
    "dotted key": "a" + ".a" * 30_000 + " = 1",
    "dotted heading": "[a" + ".a" * 30_000 + "]",
}
# By case: the reader, the content or a function that writes it, and what the refusal must say.
CASES = {
    **{f"{name}: 4 GiB": (name, sparse, "limit|at most|not a whole") for name in SAMPLES},
    **{f"{name}: a pipe": (name, os.mkfifo, "a pipe|not a file|is missing") for name in SAMPLES},
    **{
        f"{name}: a device": (name, lambda path: path.symlink_to("/dev/zero"), "a device|not a file|a link")
        for name in SAMPLES
    },
    **{f"{name}: {kind}": (name, NESTS[kind], "200 levels") for name in TOMLS for kind in NESTS},
    **{f"{name}: open lists": (name, "[" * 10**5, "200 levels") for name in JSONS},
    **{f"{name}: tables": (name, '{"a":' * 250 + "1" + "}" * 250, "200 levels") for name in JSONS},
    "digits": ("results", '{"format": ' + "1" * 10**6 + "}", "digits"),
    "values": ("results", lambda path: path.write_text("[" + "[]," * 25_000_001), "50,000,000 values"),
    "rows": ("gemms", "m,n,k\n" + "1,2,3\n" * 100_001, "limit is 100,000 rows"),
    "empty rows": ("gemms", "m,n,k\n" + "\n" * 2**23, "limit is 100,000 rows"),
    "one cell": ("gemms", "m,n,k\n" + "1" * 2**23, "line 2: field larger"),
    "lines of labels": ("list", "1\n" * 2**22, "limit is 1,048,576 lines"),
    "gzip of a table": ("gemms", expanding(b"m,n,k\n", 4096), "an archive"),
    "gzip that owns up": ("idx", expanding(idx((2**22, 32, 32), b""), 4096), "may hold 1 to"),
    "gzip that does not": ("idx", expanding(idx((1, 4, 4), b""), 4096), "damaged"),
    "gzip of labels": ("gzip", expanding(idx((2**25,), b""), 32), "limit is 16,777,216 labels"),
    "npz that expands": ("npz", zipped(["x.npy"], claimed_bytes=2**33), "unpacks to"),
    "npz in bzip2": ("npz", zipped(["x.npy"], zipfile.ZIP_BZIP2), "NumPy did not compress"),
    "npz of many": ("npz", zipped([f"{n}.npy" for n in range(1001)]), "limit is 1,000 arrays"),
    "npy header": ("npy", npy_header((2**40,)), "damaged"),
    "npy of empty inputs": ("npy", npy_header((2**40, 0)), "damaged"),
    "output header": ("kit output", npy_header((2**40,)), "not a whole"),
    "large image": ("png", png(9000), "limit for an image"),
    "huge image": ("png", png(2**20), "limit for an image"),
}


def test_each_is_refused_within_2_gb_and_10_processor_seconds(tmp_path_factory):
    """One process reads them all, since starting it takes longer than they do."""
    files = []
    for name, content, _ in CASES.values():
        path = SAMPLES[name].path(tmp_path_factory.mktemp("case"))
        if callable(content):
            content(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        files.append((name, str(path)))
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, json.dumps(files)],
        cwd=Path(__file__).parents[1] / "support",
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # each thread reserves address space
        capture_output=True,
        text=True,
        timeout=300,
    )
    said = dict(zip(CASES, done.stdout.splitlines(), strict=False))
    assert done.returncode == 0, (list(CASES)[len(said) :][:1], done.stderr)
    assert {case: said[case] for case, (*_, words) in CASES.items() if not re.search(words, said[case])} == {}


def test_a_folder_is_walked_within_its_limit_even_for_a_fleet(tmp_path, monkeypatch):
    (tmp_path / "a.png").write_bytes(SAMPLES["png"].clean)
    for name in ("loop", "another"):
        (tmp_path / name).symlink_to(tmp_path)
    assert list(data_upload(str(tmp_path), "data").files.values()) == [tmp_path / "a.png"]
    monkeypatch.setattr("tierbench.models.datasets.labels.MAX_ENTRIES", 2)
    with pytest.raises(InputError, match="the limit is 2 files"):
        data_upload(str(tmp_path), "data")


def test_running_out_of_memory_is_said_plainly(tmp_path, monkeypatch):
    def exhaust(*_, **__):
        raise MemoryError

    monkeypatch.setattr(np.lib.format, "read_array", exhaust)
    monkeypatch.setattr(Results, "model_validate", exhaust)
    for sample in (SAMPLES["npz"], SAMPLES["results"]):
        with pytest.raises(InputError, match=f"{sample.file}: there is too little free memory"):
            sample.result(tmp_path, sample.clean)


def test_values_beyond_the_models_floats_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"ranges from 1e\+300 .* takes float32"):
        SAMPLES["npy"].result(tmp_path, written(np.save, np.full((1, 4, 4), 1e300)))
