"""OpenVINO's CPU plugin: a compiled model for each step."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tierbench_kernels.backend import Backend, Options
from tierbench_kernels.backends.peer import require

_TELEMETRY = "openvino_telemetry"


def create(options: Options) -> Backend:
    with _telemetry_hidden():
        require("openvino", options, 'pip install ".[openvino]" in a checkout of tierbench')
    from tierbench_kernels.backends.openvino.backend import OpenVinoBackend

    return OpenVinoBackend(options)


@contextmanager
def _telemetry_hidden() -> Iterator[None]:
    """Hides OpenVINO's telemetry package, which would report each import.

    OpenVINO then uses a silent stub.
    """
    loaded = sys.modules.pop(_TELEMETRY, None)
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]  # makes importing it fail
    try:
        yield
    finally:
        del sys.modules[_TELEMETRY]
        if loaded is not None:
            sys.modules[_TELEMETRY] = loaded
