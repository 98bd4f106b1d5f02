"""PyTorch on an NVIDIA card: convolution by cuDNN, and GEMM by cuBLAS.

Both sum 16-bit products in fp32. A GEMM stores those sums, but a convolution rounds them to the type of its
operands, which its step's output format says.
"""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch

from tierbench_kernels.backend import (
    TF32,
    Accelerator,
    Call,
    Capabilities,
    Format,
    Options,
    Request,
    Step,
    UnavailableError,
)
from tierbench_kernels.backends.cuda.cards import require_card
from tierbench_kernels.backends.layouts import Stored, stored_step
from tierbench_kernels.backends.peer import weights_of
from tierbench_kernels.backends.torch.graphs import TimedGraph, graph_of, trial_seconds
from tierbench_kernels.backends.torch.operators import bordered, split_padding, with_weights
from tierbench_kernels.backends.torch.tensors import CHANNELS_LAST, SlotBackend, from_numpy
from tierbench_kernels.problem import ConvProblem, Problem

_MAX_CACHED_GRAPHS = 4  # enough for one case's samples; each keeps its results and workspace in memory
_EVICTION_CACHE_MULTIPLE = 4
_MEMORY_FORMATS = {CHANNELS_LAST: torch.channels_last, "nchw": torch.contiguous_format}


def open_card(options: Options, index: int) -> "TorchCardBackend":
    if torch.version.cuda is None:
        raise UnavailableError(
            f"torch {torch.__version__} was built without CUDA; install a CUDA build from pytorch.org"
        )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns about the error that it then raises
            torch.cuda.init()
        require_card(index, torch.cuda.device_count())
        return TorchCardBackend(options, index, torch.device("cuda", index))
    except UnavailableError:
        raise
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise UnavailableError(f"torch cannot open card {index}: {reason}") from error


class _Operator(NamedTuple):
    run: Callable[..., torch.Tensor]
    input: Format
    output: Format
    variant: str


class TorchCardBackend(SlotBackend):
    def __init__(self, options: Options, index: int, place: torch.device) -> None:
        super().__init__(options)
        properties = torch.cuda.get_device_properties(index)
        self.index, self.place, self._cache_bytes = index, place, properties.L2_cache_size
        self._graphs: OrderedDict[tuple[Call, ...], TimedGraph[None]] = OrderedDict()
        self._layouts: dict[tuple[Problem, bool], str] = {}
        self._zeros: torch.Tensor | None = None
        self.device = f"cuda:{index}"
        self.accelerator = Accelerator(
            name=properties.name,
            memory_bytes=properties.total_memory,
            free_bytes=torch.cuda.mem_get_info(index)[0],
            cache_bytes=properties.L2_cache_size,
            shares_host_memory=bool(properties.is_integrated),
            uuid=str(properties.uuid),
        )
        is_ampere = properties.major >= 8  # or later
        self.capabilities = Capabilities(
            precisions=dict.fromkeys(("gemm", "conv"), ("fp32", "fp16", *["bf16"] * is_ampere)),
            algorithms={"fp32": ("fp32", TF32)} if is_ampere else {},
        )

    def _prepare(self, request: Request) -> Step:
        problem, tf32 = request.problem, request.algorithm == TF32
        with card_memory(), card_settings(tf32):
            if isinstance(problem, ConvProblem):
                run, form, output_form, variant = self._convolution(request, problem)
            else:
                run, form, output_form, variant = self._product(request)

        def bind(inputs: Sequence[Stored], output: Stored) -> Call:
            def call() -> None:
                output.values = None  # freed first, so that the result takes the same memory
                with card_memory(), card_settings(tf32):
                    output.values = run(*[tensor.values for tensor in inputs])

            return call

        forms, variant = [form] * len(problem.inputs), f"{variant} {TF32 if tf32 else problem.precision}"
        if output_form.element != "fp32":
            variant += ", with rounded sums"
        return stored_step(problem, bind, forms, output_form, variant, problem.weight_bytes)

    def _product(self, request: Request) -> _Operator:
        problem, run = request.problem, torch.matmul
        if problem.precision != "fp32":
            multiply = torch.mm if len(problem.output.shape) == 2 else torch.bmm
            run = partial(multiply, out_dtype=torch.float32)
        if problem.weights:
            run = with_weights(run, from_numpy(weights_of(request).copy()).to(self.place))
        return _Operator(run, Format(problem.precision), Format("fp32"), "matmul")

    def _convolution(self, request: Request, problem: ConvProblem) -> _Operator:
        """Returns a convolution in whichever memory format is faster in a trial.

        Tensor cores prefer channels last, and most fp32 kernels do not.
        """
        padding, _, border = split_padding(problem, by_kernel=True)
        weights = from_numpy(weights_of(request).copy()).to(self.place)
        window = (problem.stride, padding, problem.dilation, problem.groups)

        def convolve(layout: str) -> Callable[..., torch.Tensor]:
            arranged = weights.contiguous(memory_format=_MEMORY_FORMATS[layout])
            return bordered(with_weights(torch.nn.functional.conv2d, arranged, None, *window), border, 0)

        def seconds(layout: str) -> float:
            shape = (problem.batch, problem.channels, problem.height, problem.width)
            images = weights.new_ones(shape).contiguous(memory_format=_MEMORY_FORMATS[layout])
            return trial_seconds(self.index, partial(convolve(layout), images))

        key = problem, request.algorithm == TF32
        if request.inputs and request.inputs[0].layout in _MEMORY_FORMATS:
            layout = request.inputs[0].layout
        elif key in self._layouts:  # every cold copy of a case must use the same layout
            layout = self._layouts[key]
        else:
            layout = self._layouts[key] = min(_MEMORY_FORMATS, key=seconds)
        form = Format(problem.precision, layout)
        return _Operator(convolve(layout), form, form, f"conv2d {layout}")

    def _to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        with card_memory():
            return tensor.to(self.place)

    def release(self) -> None:
        self._graphs.clear()
        torch.cuda.empty_cache()

    def wait(self) -> None:
        torch.cuda.synchronize(self.index)

    def time(self, calls: Sequence[Call]) -> float:
        key = tuple(calls)  # the key keeps alive all the memory that the graph points to
        if key not in self._graphs:
            if len(self._graphs) == _MAX_CACHED_GRAPHS:
                self._graphs.popitem(last=False)
            self._graphs[key] = graph_of(self.index, calls)
        self._graphs.move_to_end(key)
        return sum(self._graphs[key].seconds())

    def evictor(self) -> Call:
        if self._zeros is None:
            with card_memory():
                count = _EVICTION_CACHE_MULTIPLE * self._cache_bytes // 4
                self._zeros = torch.zeros(count, dtype=torch.float32, device=self.place)
        sweep: Call = self._zeros.sum
        return sweep

    def versions(self) -> dict[str, str]:
        found = {
            "torch": torch.__version__,
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),
        }
        return {name: str(version) for name, version in found.items() if version}


@contextmanager
def card_memory() -> Iterator[None]:
    """Turns CUDA's out-of-memory error into a MemoryError."""
    try:
        yield
    except torch.cuda.OutOfMemoryError as error:
        sizes = ". ".join(str(error).split(". ")[:3])  # the rest is advice on its allocator
        raise MemoryError(f"{sizes}; try a smaller size") from error


@contextmanager
def card_settings(tf32: bool = False, with_cudnn: bool = True) -> Iterator[None]:
    """Sets the process-wide cuDNN and TF32 flags, and restores them afterwards. cuDNN defaults to TF32."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    previous = cudnn.enabled, cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32
    cudnn.enabled, cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = with_cudnn, True, tf32, tf32
    try:
        yield
    finally:
        cudnn.enabled, cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = previous
