"""Writes a calibration kit: plain files that someone else times with their own SDK, and sends back.

A kit holds no expected outputs, so the recipient can return correct outputs only by running its models.
"""

import contextlib
import hashlib
import re
import shutil
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path

import numpy as np

from tierbench.errors import InputError
from tierbench.features.settings import OnProgress
from tierbench.measure.records.gather import version
from tierbench.measure.request import Progress
from tierbench.models.feeds import generated_inputs
from tierbench.models.generic import family_of, kit_names
from tierbench.models.spec import ModelSpec
from tierbench.results.costs import Kit, KitCase
from tierbench.runtimes.onnx_models import standard_model

MANIFEST, TIMINGS, ABOUT = "kit.json", "timings.csv", "about.csv"
FOLDERS = ("models", "inputs", "outputs")
_README = """\
# A calibration kit

Please time these {count} small networks on your device, with your own SDK. Their times let the sender
estimate larger networks on it. You don't need tierbench, which wrote this kit.

## With the script

```sh
pip install numpy openvino
python time_kit.py --sdk openvino --threads 1
```

`--sdk onnxruntime` works too. For any other SDK, fill in the three methods of `YourSdk` at the top of
`time_kit.py`, and give `--sdk yours`. The script fills in both sheets and `outputs/`. It times for two
minutes; compiling comes on top. `--help` has the options. Keep the machine otherwise idle.

## By hand

1. Compile `models/CASE.onnx`, with the same settings for every case. Don't edit the file.
2. Give it `inputs/CASE.0.npy`, and any further inputs by their numbers. `kit.json` has their names, in order.
3. Warm it up, and time 20 or more single runs, each until the device has finished. Spread them over a few
   minutes if you can. Write the 10th percentile in `timings.csv`, in milliseconds for the whole batch.
4. Beside it, write the precision that the SDK really multiplied in: `fp32`, `tf32`, `fp16`, `bf16` or `int8`.
   Many SDKs choose a narrower one than the file's without saying so.
5. Save each output as `outputs/CASE.0.npy` and so on, with `numpy.save`: real values, not quantized codes, in
   the ONNX file's layout.
6. In `about.csv`, name the device and the SDK with its version. Give any count of CPU threads, and say
   with yes or no whether the times include copying inputs to the device and outputs back.

Leave the time empty for a case that your SDK cannot run, and say why under `note`. The rest still count.
If you are short of time, run the first cases only: they cover the kinds of network evenly.

## What to send back

`kit.json`, `timings.csv`, `about.csv` and `outputs/`, and any `models/proxy-*.onnx`.
The rest may stay with you.

Every output is checked, at the tolerance of the precision that you state. A case with a wrong or missing
output is left out. The times are recorded as self-reported.
"""
_SCRIPT = "time_kit.py"
_WEIGHT_COPIES = 3  # an SDK may hold the file's weights, its own copy, and a packed copy
_SESSION_BYTES = 4 * 2**20
_MAX_SEED = 2**32 - 1


def model_file(case: str) -> str:
    return f"models/{case}.onnx"


def array_file(folder: str, case: str, number: int) -> str:
    return f"{folder}/{case}.{number}.npy"


def write_kit(
    folder: Path, proxies: Sequence[Path], case_count: int | None, seed: int, progress: OnProgress
) -> Kit:
    """Writes a kit with the `proxies` and the first `case_count` generated calibration networks.

    The proxies are written first, so that an invalid one fails before time is spent on the rest.
    """
    if not 0 <= seed <= _MAX_SEED:
        raise InputError(f"--seed must be from 0 to {_MAX_SEED}, not {seed}")
    names = kit_names(seed)
    if case_count is not None and not 1 <= case_count <= len(names):
        raise InputError(f"--cases must be from 1 to {len(names)}, not {case_count}")
    specs = {_proxy_name(path, n): ModelSpec(str(path.absolute())) for n, path in enumerate(proxies, 1)}
    specs |= {name: ModelSpec(name) for name in names[:case_count]}
    with _new_kit_folder(folder):
        cases: list[KitCase] = []
        for name, spec in specs.items():
            if progress:
                progress(Progress("writing", len(cases) / len(specs)))
            cases.append(_write_case(folder, name, spec, seed))
        size_bytes = sum(path.stat().st_size for path in folder.glob("*/*"))
        kit = Kit(version=version(), seed=seed, size_bytes=size_bytes, cases=cases)
        texts = {
            "README.md": _README.format(count=len(cases)),
            _SCRIPT: resources.files(__package__).joinpath(_SCRIPT).read_text("utf-8"),
            TIMINGS: "case,latency_ms,precision,note\n" + "".join(f"{name},,,\n" for name in specs),
            ABOUT: "device,sdk,threads,transfers_timed\nunknown,unknown,unknown,unknown\n",
            MANIFEST: kit.model_dump_json(indent=1) + "\n",
        }
        for name, text in texts.items():
            (folder / name).write_text(text, "utf-8")
    return kit


def _proxy_name(path: Path, number: int) -> str:
    stem = re.sub(r"[^a-z0-9]+", "-", path.stem.lower()).removeprefix("proxy")[:60].strip("-")
    return f"proxy-{number}-{stem}".rstrip("-")


def _write_case(folder: Path, name: str, spec: ModelSpec, seed: int) -> KitCase:
    graph, model = spec.graph(), standard_model(spec, seed).whole()
    content = model.SerializeToString()
    path = folder / model_file(name)
    path.write_bytes(content)
    is_generic = family_of(name) is not None
    imported_spec = spec if is_generic else ModelSpec(str(path))  # `import` will see only the kit's copy
    for number, values in enumerate(generated_inputs(imported_spec, seed)):
        np.save(folder / array_file("inputs", name, number), values, allow_pickle=False)
    activation_bytes = sum(layer.activation_bytes for layer in graph.layers)
    return KitCase(
        name=name,
        role="calibration" if is_generic else "proxy",
        digest=(graph if is_generic else imported_spec.graph()).digest,
        sha256=hashlib.sha256(content).hexdigest(),
        inputs=[value.name for value in model.graph.input],
        outputs=[value.name for value in model.graph.output],
        memory_bytes=_WEIGHT_COPIES * len(content) + activation_bytes + _SESSION_BYTES,
    )


@contextlib.contextmanager
def _new_kit_folder(folder: Path) -> Iterator[None]:
    """Creates the kit's subfolders in a new or empty folder, and removes them if writing fails."""
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"--kit {folder}: exists already; name a new or empty folder")
        try:
            for name in FOLDERS:
                (folder / name).mkdir(parents=True)
            yield
        except BaseException:
            for name in FOLDERS:
                shutil.rmtree(folder / name, ignore_errors=True)
            raise
    except OSError as error:
        raise InputError(f"--kit {folder}: cannot be written: {error.strerror}") from None
