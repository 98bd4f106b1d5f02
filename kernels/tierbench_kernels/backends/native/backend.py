"""Hands problems to the C++ drivers."""

from collections.abc import Callable, Sequence
from functools import partial

from tierbench_kernels.backend import Call, Capabilities, Constants, Options, Probe, Request, Step
from tierbench_kernels.backends.host import checked_weights, host_step
from tierbench_kernels.backends.native import _native, attention, passes
from tierbench_kernels.backends.native.fields import product_fields, stage_arrays, with_residual
from tierbench_kernels.backends.native.machine import check_isa, choose_isa, machine
from tierbench_kernels.backends.native.probes import roof_probes
from tierbench_kernels.backends.native.tensors import PackingBackend
from tierbench_kernels.backends.native.transposed import transposed_step
from tierbench_kernels.backends.packing import packed_sides, stored_bytes, with_packing
from tierbench_kernels.precision import HALF_FLOATS, NETWORK_PRECISIONS, Array
from tierbench_kernels.problem import ACTIVATIONS, AttentionProblem, GatherProblem


class NativeBackend(PackingBackend):
    name = "native"
    isa: str
    capabilities = Capabilities(
        precisions={
            **dict.fromkeys(("gemm", "conv"), tuple(NETWORK_PRECISIONS)),
            **passes.PRECISIONS,
            "attention": attention.PRECISIONS,
        },
        fusions=(
            "scale",
            "bias",
            "residual",
            "clip",
            "quantize",
            "thresholds",
            "table",
            "dynamic",
            *HALF_FLOATS,
            *ACTIVATIONS,
        ),
        always_exact=True,
        operations=passes.OFFERED,
        packs=True,
    )

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.isa = choose_isa(options.selector)
        check_isa(self.isa)
        self._machine = machine(self.isa, options.threads, options.cpus)

    def _prepare(self, request: Request) -> Step:
        problem = request.problem
        if isinstance(problem, AttentionProblem):
            return self._attention(problem, request.constants)
        reads, writes = packed_sides(request)
        if problem.kind == "transposed-conv":
            step = transposed_step(request, reads, self._product, self._pass_binder)
            return with_packing(step, problem, reads, writes)
        step = self._product(request, reads, writes) if problem.depth else self._pass(request, reads)
        return with_packing(step, problem, reads, writes)

    def _product(self, request: Request, packed_input: bool, packed_output: bool) -> Step:
        problem, constants = request.problem, request.constants
        step = _native.Step(self._machine, *product_fields(problem, packed_input, packed_output))
        packed = None
        if (values := checked_weights(problem, constants)) is not None:
            packed = constants.packed((self.name, step.layout), partial(step.pack, values))
        # `bind` must not refer to `constants`, or the unpacked weights would live as long as the step.
        stages, thresholds, zeros = (
            stage_arrays(problem, constants),
            constants.thresholds,
            constants.weight_zeros,
        )

        def bind(inputs: Sequence[Array], output: Array) -> Call:
            weights = inputs[1] if packed is None else packed
            return step.bind(
                weights, inputs[0], output, with_residual(stages, problem, inputs), thresholds, zeros
            )

        weight_bytes = 0 if packed is None else step.packed_bytes
        return host_step(problem, bind, step.variant, weight_bytes, 2 * step.executed_macs)

    def _attention(self, problem: AttentionProblem, constants: Constants) -> Step:
        step = _native.Attention(self._machine, problem.precision, attention.fields(problem, constants))
        stages = stage_arrays(problem, constants)

        def bind(inputs: Sequence[Array], output: Array) -> Call:
            return step.bind(
                *attention.arrays(problem, inputs), output, with_residual(stages, problem, inputs)
            )

        return host_step(problem, bind, step.variant, 0, 2 * step.executed_macs)

    def _pass(self, request: Request, packed: bool) -> Step:
        problem, constants = request.problem, request.constants
        described = passes.describe(problem, constants, packed)
        stages = stage_arrays(problem, constants, described.along_row)
        run = self._pass_binder(described)

        def bind(inputs: Sequence[Array], output: Array) -> Call:
            for array, operand in zip((*inputs, output), (*problem.inputs, problem.output), strict=True):
                if array.nbytes != stored_bytes(operand, packed):
                    raise ValueError(f"{problem} takes {operand.element.name} of shape {operand.shape}")
            return run(described.arrays(inputs), output, with_residual(stages, problem, inputs))

        weight_bytes = 0
        if isinstance(problem, GatherProblem) and problem.constant:
            weight_bytes = problem.picked.size * problem.picked.element.dtype.itemsize
        return host_step(problem, bind, f"{self.isa} {described.operation}", weight_bytes)

    def _pass_binder(self, described: passes.Pass) -> Callable[..., Call]:
        return partial(_native.bind_pass, self._machine, _native.Pass(*described.fields()))

    def probes(self) -> list[Probe]:
        return roof_probes(self.isa, self.options.threads, self.options.cpus)

    def versions(self) -> dict[str, str]:
        return {"compiler": _native.compiler}
