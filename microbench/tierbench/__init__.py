"""Measures a device at each precision down to one bit, and explains why a network is slow on it.

Each command is a function here. The functions load on first use, so importing the package is fast.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tierbench import notebooks
from tierbench.errors import InputError, UnsavedError

if TYPE_CHECKING:
    from tierbench.features.benchmark.command import kernels, layers, network, roofs, run
    from tierbench.features.calibrate.command import calibrate
    from tierbench.features.compare.command import compare
    from tierbench.features.diagnose.command import diagnose
    from tierbench.features.fleet.command import fleet
    from tierbench.features.importing.command import devices, import_
    from tierbench.features.listing.command import backends, inspect
    from tierbench.features.predict.command import predict
    from tierbench.features.proxy.command import synth
    from tierbench.features.report.command import export, report
    from tierbench.features.scorecard.command import scorecard
    from tierbench.features.sweep.command import sweep

# ONNX Runtime's official builds send telemetry unless this is set before they are imported. Setting it here
# covers every process and every indirect import, since this file runs before the rest of the package.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "InputError",
    "UnsavedError",
    "backends",
    "calibrate",
    "compare",
    "devices",
    "diagnose",
    "export",
    "fleet",
    "import_",
    "inspect",
    "kernels",
    "layers",
    "network",
    "predict",
    "report",
    "roofs",
    "run",
    "scorecard",
    "sweep",
    "synth",
]

# Each function is in features/NAME/command.py. NAME is the function's own name, except for these.
_FEATURE_FOLDERS = {
    **dict.fromkeys(("kernels", "layers", "network", "roofs", "run"), "benchmark"),
    **dict.fromkeys(("devices", "import_"), "importing"),
    **dict.fromkeys(("backends", "inspect"), "listing"),
    "export": "report",
    "synth": "proxy",
}


def _cell_html(document: Any) -> str:
    from tierbench.features.report.command import cell_html

    return cell_html(document)


notebooks.cell_html = _cell_html


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'tierbench' has no attribute {name!r}")
    from tierbench.features.public import public

    return public(
        getattr(import_module(f"tierbench.features.{_FEATURE_FOLDERS.get(name, name)}.command"), name)
    )


def __dir__() -> list[str]:
    return __all__
