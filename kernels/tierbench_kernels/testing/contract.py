"""What every backend must get right, in every precision that its capabilities claim."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, partial
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tierbench_kernels.backend import PACKED, Backend, Capabilities, Constants, Format
from tierbench_kernels.blocks import LAYOUTS, blocks_of
from tierbench_kernels.precision import BLOCK_PRECISIONS, HALF_FLOATS, PRECISIONS
from tierbench_kernels.problem import ACTIVATIONS, ConversionProblem, Epilogue, GemmProblem, Problem
from tierbench_kernels.reference import random_operands
from tierbench_kernels.registry import open_backend
from tierbench_kernels.testing import passes
from tierbench_kernels.testing.attention import attention, attentions, hard_operands
from tierbench_kernels.testing.checks import check, run
from tierbench_kernels.testing.passes import concats, conversions, elementwise, norms, pools, transposes
from tierbench_kernels.testing.problems import (
    conv,
    convs,
    epilogues,
    epilogues_to,
    every_activation,
    gemm,
    gemms,
    packable,
    thresholds,
)

_Test = TypeVar("_Test", bound=Callable[..., None])
_Condition = Callable[[Capabilities, str], object]
_EVERY_FUSION = Epilogue(scale=True, bias=True, residual=True, low=-100.0, output="int8")
_open = cache(open_backend)


class Case(NamedTuple):
    spec: str
    precision: str


def _where(condition: _Condition) -> Callable[[_Test], _Test]:
    """Runs a test for the backends and precisions that meet a condition."""

    def mark(test: _Test) -> _Test:
        vars(test)["condition"] = condition
        return test

    return mark


def _has(kind: str) -> _Condition:
    return lambda offered, precision: precision in offered.precisions.get(kind, ())


def _has_every_fusion(offered: Capabilities, precision: str) -> bool:
    return _EVERY_FUSION.features <= set(offered.fusions)


def _has_thresholds(offered: Capabilities, precision: str) -> bool:
    return "thresholds" in offered.fusions and PRECISIONS[precision].result.limits is not None


def _is_block_format(offered: Capabilities, precision: str) -> bool:
    return precision in BLOCK_PRECISIONS


def _fusing_problems(precision: str, epilogue: Epilogue) -> list[Problem]:
    """Returns a problem for each kind of kernel that ends in an epilogue."""
    padding = (1, 1, 1, 1)
    return [
        gemm(precision, 7, 37, 20, epilogue=epilogue),
        gemm(precision, 1, 300, 70, epilogue=epilogue),
        gemm(precision, 101, 80, 9, epilogue=epilogue),
        conv(precision, 9, 16, 35, padding=padding, epilogue=epilogue),
        conv(precision, 9, 40, 40, groups=40, padding=padding, epilogue=epilogue),
        conv(precision, 5, 24, 24, groups=12, epilogue=epilogue),
        ConversionProblem(
            precision=precision, shape=(5, 2100), source=precision, target=epilogue.output, epilogue=epilogue
        ),
    ]


class Contract:
    """The contract tests.

    To run them, subclass this under a name that starts with `Test`, and set `backends`.
    """

    backends: ClassVar[Sequence[str]]

    def open(self, spec: str, threads: int) -> Backend:
        return _open(spec, threads)

    def examples(self, spec: str) -> int:
        """Returns how many problems each test generates.

        A backend that compiles each shape may want fewer.
        """
        return 40

    def may_decline(self, spec: str, problem: Problem) -> bool:
        """Whether the backend may raise NotImplementedError for this problem. If it runs, it is checked."""
        return False

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        condition = getattr(metafunc.function, "condition", lambda *_: True)
        offers = {spec: self.open(spec, 1).capabilities for spec in self.backends}
        cases = [
            Case(spec, precision)
            for spec, offered in offers.items()
            for precision in PRECISIONS
            if any(precision in names for names in offered.precisions.values())
            and condition(offered, precision)
        ]
        metafunc.parametrize("case", cases, ids="-".join)

    def _offered(self, case: Case) -> Capabilities:
        return self.open(case.spec, 1).capabilities

    def _unless_declined(self, case: Case, problem: Problem) -> AbstractContextManager[Any]:
        return suppress(NotImplementedError) if self.may_decline(case.spec, problem) else nullcontext()

    def _check(self, case: Case, problem: Problem, threads: int) -> None:
        with self._unless_declined(case, problem):
            operands = hard_operands(problem) if problem.kind == "attention" else None
            check(self.open(case.spec, threads), problem, operands)

    def _check_many(self, case: Case, problems: st.SearchStrategy[Problem]) -> None:
        @settings(
            max_examples=self.examples(case.spec),
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )
        @given(problems, st.sampled_from([1, 1, 3]))
        def holds(problem: Problem, threads: int) -> None:
            self._check(case, problem, threads)

        holds()

    @_where(_has("gemm"))
    def test_ragged_gemm(self, case: Case) -> None:
        self._check_many(case, gemms(case.precision))

    @_where(_has("conv"))
    def test_ragged_convolution(self, case: Case) -> None:
        self._check_many(case, convs(case.precision))

    @_where(_has_every_fusion)
    def test_fused_epilogue(self, case: Case) -> None:
        self._check_epilogues(case, epilogues, _EVERY_FUSION)
        if case.precision in self._offered(case).fusions:  # it can store this 16-bit type too
            every = dataclasses.replace(_EVERY_FUSION, output=case.precision)  # type: ignore[arg-type]
            self._check_epilogues(case, epilogues_to(case.precision), every)
            for m, n, k in [(1, 700, 333), (200, 128, 64)]:
                self._check(case, gemm(case.precision, m, n, k, epilogue=every), 1)

    def _check_epilogues(self, case: Case, drawn: st.SearchStrategy[Epilogue], every: Epilogue) -> None:
        offered = self._offered(case)
        problems: st.SearchStrategy[Problem] = gemms(case.precision, drawn)
        if _has("conv")(offered, case.precision):
            problems |= convs(case.precision, drawn)
        self._check_many(case, problems.filter(lambda problem: not offered.lacks(problem)))
        deep = gemm(case.precision, 13, 70, 20011, epilogue=every)
        for threads in () if offered.lacks(deep) else (1, 3):
            self._check(case, deep, threads)

    @_where(
        lambda offered, precision: (
            precision in ("fp32", "bf16", "int8") and {*ACTIVATIONS} & {*offered.fusions}
        )
    )
    def test_activations(self, case: Case) -> None:
        for index, epilogue in enumerate(every_activation(list(dict.fromkeys(["fp32", case.precision])))):
            self._check_where_offered(case, epilogue, index)

    @_where(lambda offered, precision: precision == "int8" and "table" in offered.fusions)
    def test_tables(self, case: Case) -> None:
        for index in range(len(_fusing_problems("int8", Epilogue()))):
            self._check_where_offered(case, Epilogue(scale=True, output="int8", table=True), index)

    def _check_where_offered(self, case: Case, epilogue: Epilogue, turn: int) -> None:
        """Checks an epilogue on a small GEMM, and on the problems of every other kind in turn."""
        problems = _fusing_problems(case.precision, epilogue)
        for problem in (problems[0], problems[turn % len(problems)]):
            if not self._offered(case).lacks(problem):
                self._check(case, problem, 1)

    @_where(lambda offered, precision: precision in ("int8", "int4-int8") and "dynamic" in offered.fusions)
    def test_a_product_that_quantizes_its_input(self, case: Case) -> None:
        constant = gemms(case.precision).filter(lambda problem: problem.constant and problem.batch == 1)
        padded = convs(case.precision).map(lambda problem: dataclasses.replace(problem, pad_value=0))
        quantizing = partial(dataclasses.replace, quantizes_input=True)
        self._check_many(case, st.builds(quantizing, constant | padded, epilogue=st.none() | epilogues))

    @_where(_has("attention"))
    def test_attention(self, case: Case) -> None:
        offered = self._offered(case)
        self._check_many(case, attentions(case.precision).filter(lambda problem: not offered.lacks(problem)))

    @_where(_has("attention"))
    def test_attention_that_spans_several_blocks(self, case: Case) -> None:
        sized = partial(attention, case.precision)
        self._check(case, sized(1, 70, 4700, 24, causal=True, offset=4600, mask=(1, 1, 1, 4700)), 1)
        self._check(case, sized(2, 1, 5001, 64, key_heads=1), 1)
        self._check(case, sized(1, 150, 1300, 128, window=500, offset=700), 3)
        self._check(case, sized(1, 300, 300, 32, causal=True, packed=True), 3)

    @_where(lambda offered, precision: precision != "int8" and _has("attention")(offered, precision))
    def test_a_nan_stays_with_its_own_query(self, case: Case) -> None:
        problem = attention(case.precision, 1, 9, 200, 5)
        inputs, constants = random_operands(problem, seed=1)
        inputs[0][0, 4, 0, 0] = np.nan
        result = run(self.open(case.spec, 1), problem, inputs, constants)
        assert np.isnan(result).sum(axis=(0, 2, 3)).tolist() == [0, 0, 0, 0, 5, 0, 0, 0, 0]

    @_where(_has("pool"))
    def test_pooling(self, case: Case) -> None:
        self._check_many(case, pools(case.precision, self._offered(case).fusions))

    @_where(_has("elementwise"))
    def test_elementwise(self, case: Case) -> None:
        offered = self._offered(case)
        self._check_many(case, elementwise(case.precision, offered.operations, offered.fusions))

    @_where(_has("conversion"))
    def test_conversion(self, case: Case) -> None:
        self._check_many(case, conversions(case.precision, self._offered(case).fusions))

    @_where(_has("norm"))
    def test_norms(self, case: Case) -> None:
        offered = self._offered(case)
        self._check_many(case, norms(case.precision, offered.fusions, offered.operations))

    @_where(lambda offered, precision: any(_has(kind)(offered, precision) for kind in passes.STRATEGIES))
    def test_other_passes(self, case: Case) -> None:
        offered = self._offered(case)
        for kind, problems in passes.STRATEGIES.items():
            # The narrower integers are moved by the same code as int8.
            distinct = kind == "transposed-conv" or case.precision in ("fp32", *HALF_FLOATS, "int8")
            if distinct and _has(kind)(offered, case.precision):
                self._check_many(case, problems(case.precision, offered.fusions))

    @_where(_has("transpose"))
    def test_transposition(self, case: Case) -> None:
        self._check_many(case, transposes(case.precision))

    @_where(_has("concat"))
    def test_concatenation(self, case: Case) -> None:
        self._check_many(case, concats(case.precision))

    @_where(_has_thresholds)
    def test_thresholds(self, case: Case) -> None:
        problems = gemms(case.precision).filter(lambda problem: problem.constant) | convs(case.precision)
        self._check_many(case, st.builds(dataclasses.replace, problems, epilogue=thresholds))

    @_where(lambda offered, precision: offered.packs and _has_thresholds(offered, precision))
    @pytest.mark.parametrize("threads", [1, 3])
    def test_packed_activations(self, case: Case, threads: int) -> None:
        backend = self.open(case.spec, threads)
        offered = backend.capabilities
        for problem in packable(case.precision):
            reads, writes = offered.reads_packed(problem), offered.writes_packed(problem)
            source = Format(problem.inputs[0].element.name, PACKED if reads else "plain")
            result = Format(problem.output.element.name, PACKED if writes else "plain")
            check(backend, problem, formats=([source], result))

    @_where(_has("gemm"))
    @pytest.mark.parametrize("threads", [1, 3])
    def test_gemms_that_span_several_blocks(self, case: Case, threads: int) -> None:
        for m, n, k in [(1, 700, 3001), (8, 130, 20011), (1700, 33, 70), (100, 300, 1100), (20, 1100, 64)]:
            self._check(case, gemm(case.precision, m, n, k), threads)

    @_where(_has("conv"))
    @pytest.mark.parametrize("threads", [1, 3])
    def test_convolutions_that_span_several_blocks(self, case: Case, threads: int) -> None:
        precision = case.precision
        for problem in [
            conv(precision, (1, 4000), 5, 9, kernel=(1, 7), padding=(0, 3, 0, 2)),
            conv(precision, 45, 32, 20, padding=(1, 1, 1, 1), batch=2),
            conv(precision, 3, 600, 70, padding=(1, 1, 1, 1), batch=2),
            conv(precision, 5, 8, 8, kernel=2, batch=150),
            conv(precision, 50, 80, 80, groups=80, padding=(1, 1, 1, 1)),
            conv(precision, 90, 3, 17, kernel=7, stride=(2, 2), padding=(3, 3, 3, 3)),
            conv(precision, (23, 19), 6, 4, stride=(3, 2), dilation=(2, 3), padding=(4, 0, 1, 5), groups=2),
        ]:
            self._check(case, problem, threads)

    @_where(_has("conv"))
    @pytest.mark.parametrize("channels", [1, 31, 33, 40, 65])
    def test_padding_is_zero_even_where_a_bit_cannot_hold_it(self, case: Case, channels: int) -> None:
        problem = conv(case.precision, 3, channels, 1, padding=(1, 1, 1, 1))
        image, weights = (np.ones(o.shape, o.element.dtype) for o in (problem.inputs[0], problem.weights))
        with self._unless_declined(case, problem):
            result = run(self.open(case.spec, 1), problem, [image], Constants(weights))
            taps = np.array([[4, 6, 4], [6, 9, 6], [4, 6, 4]])
            right = [channels * taps]
            if case.precision in HALF_FLOATS:  # a library rounds its output to that type
                right.append(right[0].astype(image.dtype))
            assert result[0, :, :, 0].tolist() in [each.tolist() for each in right]

    @_where(lambda _, precision: PRECISIONS[precision].max_depth)
    @pytest.mark.parametrize("ends", [(0, 0), (0, 1), (1, 0), (1, 1)])
    def test_extreme_integers_never_saturate(self, case: Case, ends: tuple[int, int]) -> None:
        backend, types = self.open(case.spec, 1), PRECISIONS[case.precision]
        assert types.activations.limits and types.weights.limits
        x, w = types.activations.limits[ends[0]], types.weights.limits[ends[1]]
        sizes = [(7, 65, 1023), (7, 65, 4099), (1, 17, 131071)]
        problems: list[Problem] = [GemmProblem(m=m, n=n, k=k, precision=types.name) for m, n, k in sizes]
        problems += [conv(types.name, 34, 2, 2, kernel=kernel, groups=2) for kernel in (32, 33)]
        for problem in [*problems, conv(types.name, 5, 104, 9)]:
            if problem.weights is None or backend.capabilities.lacks(problem):
                continue
            weights = Constants(np.full(problem.weights.shape, w, np.int8))
            with self._unless_declined(case, problem):
                result = run(backend, problem, [np.full(problem.inputs[0].shape, x, np.int8)], weights)
                assert np.unique(result).tolist() == [problem.depth * x * w]

    @_where(lambda offered, precision: precision == "fp32" and _has("gemm")(offered, precision))
    def test_a_nan_stays_in_its_own_row(self, case: Case) -> None:
        x = np.ones((9, 21), np.float32)
        x[4, 0] = np.nan
        weights = Constants(np.ones((21, 5), np.float32))
        result = run(self.open(case.spec, 1), GemmProblem(m=9, n=5, k=21), [x], weights)
        assert np.isnan(result).sum(axis=1).tolist() == [0, 0, 0, 0, 5, 0, 0, 0, 0]

    @_where(_is_block_format)
    def test_each_block_of_activations_has_its_own_scale(self, case: Case) -> None:
        problem = gemm(case.precision, 7, 19, 1024)
        (x,), constants = random_operands(problem, seed=2)
        x *= np.repeat(2.0 ** np.random.default_rng(2).integers(-4, 5, (7, 32)), 32, axis=1)
        x *= np.array([[1], [1e-20], [1e20], [0], [1], [1], [1e-42]])
        x[4, 256:512], x[5, 700] = 0, -1000
        check(self.open(case.spec, 1), problem, ([x], constants))

    @_where(_is_block_format)
    @pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
    @pytest.mark.parametrize("scale", [65504, -(2.0**-24)])
    def test_extreme_blocks_never_saturate(self, case: Case, byte: int, scale: float) -> None:
        problem = gemm(case.precision, 2, 9, 512)
        assert problem.weights
        weights = np.full(problem.weights.shape, byte, np.uint8)
        for field in LAYOUTS[case.precision].largest_scales:
            blocks_of(weights, case.precision)[field] = scale
        x = np.repeat(np.array([[1], [-1]], np.float32), problem.k, axis=1)
        check(self.open(case.spec, 1), problem, ([x], Constants(weights)))

    @_where(_is_block_format)
    def test_quantizing_hides_no_nan_or_infinity(self, case: Case) -> None:
        problem = gemm(case.precision, 5, 9, 512)
        (x,), constants = random_operands(problem, seed=3)
        x[1, 300], x[2, 7] = np.nan, np.inf
        result = run(self.open(case.spec, 1), problem, [x], constants)
        assert np.isfinite(result).sum(axis=1).tolist() == [9, 0, 0, 9, 9]

    @_where(lambda offered, precision: _has("conv")(offered, precision) and _has("conv")(offered, "fp32"))
    def test_what_an_earlier_call_left_in_scratch_changes_nothing(self, case: Case) -> None:
        poison = conv("fp32", 40, 8, 1, padding=(1, 1, 1, 1))
        nans = np.full(poison.inputs[0].shape, np.nan, np.float32)
        for problem in [
            conv(case.precision, (1, 70), 3, 1, kernel=1),
            conv(case.precision, (1, 1601), 3, 2, kernel=(1, 3), padding=(0, 1, 0, 1)),
            conv(case.precision, 11, 3, 3, groups=3, batch=2),
        ]:
            run(self.open(case.spec, 1), poison, [nans], Constants(np.ones(poison.weights.shape, np.float32)))
            self._check(case, problem, 1)
