"""Opening a network keeps about one copy of its weights, and gives the right answer."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# In a process of its own, since a peak never falls. The first, tiny model pays for the imports.
_MEASURE = """
import json, re, sys
from pathlib import Path
sys.path.insert(0, sys.argv[1])
from large_weights import save
from tierbench.models.feeds import generated_inputs
from tierbench.models.onnx import editing
from tierbench.models.spec import ModelSpec
from tierbench.runtimes.reference import Reference, mismatch
from tierbench.runtimes.registry import open_backend, open_session

def status_bytes(key):
    return 1024 * int(re.search(key + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

editing.MAX_EMBEDDED_BYTES = 0
for layers, width in (2, 128), (40, 1024):
    spec = ModelSpec(str(save(Path(sys.argv[2]), layers, width)))
    inputs, before = generated_inputs(spec), status_bytes("VmRSS")
    expected = Reference(spec).expected(inputs)
    wrong = mismatch(open_session(open_backend(sys.argv[3]), spec).run(inputs), expected)
print(json.dumps([wrong, (status_bytes("VmHWM") - before) / (4 * layers * width**2)]))
"""


# OpenVINO keeps the file mapped beside its packed weights.
@pytest.mark.parametrize(
    ("backend", "most_copies"), [("native", 1.6), ("onnxruntime", 1.6), ("openvino", 2.6)]
)
def test_the_reference_and_a_session_hold_no_spare_copy(tmp_path, backend, most_copies):
    if sys.platform != "linux":
        pytest.skip("hardware: only Linux tells a process its peak memory")
    if backend != "native":
        pytest.importorskip(backend)
    command = [sys.executable, "-c", _MEASURE, Path(__file__).parents[2] / "benchmarks", tmp_path, backend]
    # glibc then gives these small tensors back to the system when they are freed, as it does large ones.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    wrong, copies = json.loads(subprocess.check_output(command, env=environment))
    assert wrong is None and copies < most_copies
