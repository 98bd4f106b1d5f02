"""Runs the measuring engine in this process, over sessions whose times come from a formula.

They use the fake backend's clock. Its selector picks a behaviour, as in `fake:stale`.
"""

import time

import numpy as np

import fake_backend
import onnx_text
from tierbench.measure.worker import network, pool, server
from tierbench.runtimes import Session, SessionFacts, StepFacts
from tierbench.runtimes.reference import Reference
from tierbench_kernels import registry

STEP_SECONDS = 1e-3
LAYOUT_SECONDS = 1e-4
WIDTH, CLASSES = 16, 8


def install(folder, monkeypatch):
    """Gives the requests that workers get, each as its method's name."""
    fake_backend.install(folder, monkeypatch)
    monkeypatch.setattr(registry, "_modules", registry._modules.__wrapped__)  # or it would outlive the test
    requests = []

    class InProcess:
        def __init__(self, target):
            self.loaded, self.alive, self._server = {}, True, server.Server()

        def ask(self, timeout_seconds, method, *arguments):
            requests.append(method)
            try:
                return getattr(self._server, method)(*arguments)
            except Exception as error:
                raise server._job_error(error) from error

        def kill(self):
            self.alive = False

        wake = sleep = lambda self: None

    monkeypatch.setattr(pool, "Worker", InProcess)
    for module in (network, server):
        monkeypatch.setattr(module, "open_session", FakeSession)
    return requests


def write_model(path):
    """Two blocks of two products, and a head that picks the first `CLASSES` features."""
    proto = onnx_text.model(
        f"""(float[batch,{WIDTH}] x) => (float[batch,{CLASSES}] y) {{
            a = MatMul(x, w0) b = MatMul(a, w1) c = MatMul(b, w2) d = MatMul(c, w3) y = MatMul(d, head)
        }}""",
        **{f"w{index}": np.eye(WIDTH, dtype=np.float32) for index in range(4)},
        head=np.eye(WIDTH, CLASSES, dtype=np.float32),
    )
    names = ["body.0/first", "body.0/second", "body.1/first", "body.1/second", "head/last"]
    for node, name in zip(proto.graph.node, names, strict=True):
        node.name = name
    path.write_bytes(proto.SerializeToString())
    return path


class FakeSession(Session):
    """A step for each layer, and a change of layout after the first."""

    def __init__(self, backend, spec, seed, provider):
        self._backend, self._mode = backend, backend.options.selector
        if self._mode == "refuse":
            raise NotImplementedError("no Frobnicate kernel")
        self._reference, self._outputs = Reference(spec, seed), None
        fallback = "no such kernel" if self._mode == "lacking" else None
        steps = [StepFacts(each.name, each.kind, (each.name,), "formula") for each in spec.graph().layers]
        steps.insert(1, StepFacts("reorder", "conversion", (), "formula", fallback=fallback))
        self.facts = SessionFacts("formula", "card" if self._mode == "card" else backend.device, tuple(steps))
        self._scale, self._timed = 1e-5 if self._mode == "fast" else 1, False
        self._seconds = sum(self.profile())

    def load(self, inputs):
        self._inputs = inputs

    def compute(self):
        self._backend.now += self._seconds
        self._timed |= self._backend.timed

    def fetch(self):
        time.sleep(self._seconds)  # or the host's clock would prove the formula's time too long
        if self._outputs is None or self._mode != "stale":
            self._outputs = self._reference.outputs(self._inputs)
        wrong = self._mode in ("wrong", "impostor") or (self._mode == "once" and self._timed)
        return [-values if wrong else values for values in self._outputs]

    def profile(self):
        layout_seconds = 0.0 if self._mode == "coarse" else LAYOUT_SECONDS
        return [self._scale * (STEP_SECONDS if step.layers else layout_seconds) for step in self.facts.steps]
