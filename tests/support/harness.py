"""A backend that runs the native drivers in another program: see kernels/harness.cpp."""

import json
import shlex
import subprocess
from functools import cache
from typing import NamedTuple

import numpy as np

from tierbench_kernels.backend import Backend, Options
from tierbench_kernels.backends.host import host_step
from tierbench_kernels.backends.native import attention
from tierbench_kernels.backends.native.backend import NativeBackend
from tierbench_kernels.backends.native.fields import product_fields, stage_arrays, with_residual


@cache
def _start(command):
    process = subprocess.Popen(shlex.split(command), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    instruction_sets = process.stdout.readline().decode().split()
    assert instruction_sets, f"{command} did not start"
    return process, instruction_sets


def instruction_sets(command):
    return _start(command)[1]


class Facts(NamedTuple):
    probes: dict[str, int]  # the multiply-accumulates in one repeat of each, with the kernel's own first
    only_emulated: bool
    agrees_with_portable: bool


@cache
def facts(command, isa, precision):
    process, _ = _start(command)
    process.stdin.write(f"{isa} 1 facts {precision}\n".encode())
    process.stdin.flush()
    return Facts(*json.loads(process.stdout.readline()))


def _words(field):
    """A sequence goes with its length first."""
    if isinstance(field, tuple | list):
        return [len(field), *(word for each in field for word in _words(each))]
    return [field * 1]


class HarnessBackend(NativeBackend):
    def __init__(self, command, isa, threads):
        Backend.__init__(self, Options(threads))
        self.command, self.isa = command, isa

    def _product(self, request, packed_input, packed_output):
        problem, constants = request.problem, request.constants
        fields = product_fields(problem, packed_input, packed_output)

        def bind(inputs, output):
            weights = inputs[1] if constants.weights is None else constants.weights
            stages = with_residual(stage_arrays(problem, constants), problem, inputs)
            arrays = [*stages, weights, inputs[0], constants.thresholds, constants.weight_zeros]
            return lambda: self._run("product", fields, arrays, output)

        return host_step(problem, bind, self.isa, problem.weight_bytes)

    def _attention(self, problem, constants):
        fields = (problem.precision, attention.fields(problem, constants))

        def bind(inputs, output):
            stages = with_residual(stage_arrays(problem, constants), problem, inputs)
            return lambda: self._run(
                "attention", fields, [*stages, *attention.arrays(problem, inputs)], output
            )

        return host_step(problem, bind, self.isa, 0)

    def _pass_binder(self, described):
        def bind(inputs, output, stages):
            return lambda: self._run("pass", described.fields(), [*stages, *inputs], output)

        return bind

    def _run(self, kind, fields, arrays, output):
        process, _ = _start(self.command)
        payloads = [b"" if array is None else array.tobytes() for array in arrays]
        words = [
            word for field in (*fields, list(map(len, payloads)), output.nbytes) for word in _words(field)
        ]
        line = " ".join(map(str, [self.isa, self.options.threads, kind, *words]))
        process.stdin.write(line.encode() + b"\n" + b"".join(payloads))
        process.stdin.flush()
        reply = process.stdout.read(output.nbytes)
        if len(reply) < output.nbytes:
            _start.cache_clear()
            raise AssertionError(f"{self.command} ended with status {process.wait()} on {line}")
        output[...] = np.frombuffer(reply, output.dtype).reshape(output.shape)
