"""PyTorch on an NVIDIA card: convolution by cuDNN, and GEMM by cuBLAS.

Only fp32 and TF32: its narrower convolutions round their sums to the type of their operands.
"""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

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
from tierbench_kernels.backends.torch.operators import CHANNELS_LAST, bordered, split_padding, with_weights
from tierbench_kernels.backends.torch.tensors import SlotBackend
from tierbench_kernels.problem import ConvProblem

_QUEUE_SECONDS = 5e-5  # the host's time to queue a call, until it has been seen
_MOST_LEAD_SECONDS = 0.05
_LEAD_CYCLES_PER_SECOND = 4e9  # above any card's clock, so that a lead errs on the long side
_SWEPT_CACHES = 4


def open_card(options: Options, index: int) -> "TorchCardBackend":
    if torch.version.cuda is None:
        raise UnavailableError(
            f"torch {torch.__version__} was built without CUDA; install a CUDA build from pytorch.org"
        )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # it warns of what it then raises
            torch.cuda.init()
        require_card(index, torch.cuda.device_count())
        return TorchCardBackend(options, index, torch.device("cuda", index))
    except UnavailableError:
        raise
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise UnavailableError(f"torch cannot open card {index}: {reason}") from error


class TorchCardBackend(SlotBackend):
    def __init__(self, options: Options, index: int, place: torch.device) -> None:
        super().__init__(options)
        facts = torch.cuda.get_device_properties(index)
        self._index, self._place, self._cache_bytes = index, place, facts.L2_cache_size
        self._queue_seconds: dict[int, float] = {}  # by a call's id; a stale one costs a sample's lead
        self._zeros: torch.Tensor | None = None
        self.device = f"cuda:{index}"
        self.accelerator = Accelerator(
            name=facts.name,
            memory_bytes=facts.total_memory,
            free_bytes=torch.cuda.mem_get_info(index)[0],
            cache_bytes=facts.L2_cache_size,
            shares_host_memory=bool(facts.is_integrated),
            uuid=str(facts.uuid),
        )
        self.capabilities = Capabilities(
            precisions={"gemm": ("fp32",), "conv": ("fp32",)},
            algorithms={"fp32": ("fp32", TF32)} if facts.major >= 8 else {},
        )

    def _prepare(self, request: Request) -> Step:
        problem, tf32 = request.problem, request.algorithm == TF32
        with self._memory():
            run, form, variant = self._operator(request)

        def bind(inputs: Sequence[Stored], output: Stored) -> Call:
            def call() -> None:
                output.values = None  # freed first, so that the result takes the same memory
                with self._memory(), _settings(tf32):
                    output.values = run(*[tensor.values for tensor in inputs])

            return call

        forms, variant = [form] * len(problem.inputs), f"{variant} {TF32 if tf32 else 'fp32'}"
        return stored_step(problem, bind, forms, form, variant, problem.weight_bytes, skips_padding=False)

    def _operator(self, request: Request) -> tuple[Callable[..., torch.Tensor], Format, str]:
        problem = request.problem
        if problem.weights is None:
            return torch.matmul, Format("fp32"), "matmul"
        weights = torch.from_numpy(weights_of(request).copy()).to(self._place)
        if not isinstance(problem, ConvProblem):
            return with_weights(torch.matmul, weights), Format("fp32"), "matmul"
        padding, _, border = split_padding(problem, by_kernel=True)
        weights = weights.contiguous(memory_format=torch.channels_last)
        window = (problem.stride, padding, problem.dilation, problem.groups)
        run = bordered(with_weights(torch.nn.functional.conv2d, weights, None, *window), border, 0)
        return run, Format("fp32", CHANNELS_LAST), "conv2d"

    @contextmanager
    def _memory(self) -> Iterator[None]:
        try:
            yield
        except torch.cuda.OutOfMemoryError as error:
            sizes = ". ".join(str(error).split(". ")[:3])  # the rest is advice on its allocator
            raise MemoryError(f"{sizes}; try a smaller size") from error

    def _placed(self, tensor: torch.Tensor) -> torch.Tensor:
        with self._memory():
            return tensor.to(self._place)

    def wait(self) -> None:
        torch.cuda.synchronize(self._index)

    def time(self, calls: Sequence[Call]) -> float:
        """The card first spins for as long as the host needs to queue the calls, so it never waits for them.

        A graph would keep results in a pool of its own, and torch cannot upload one without running it.
        """
        key = id(calls[0])
        lead_seconds = min(len(calls) * self._queue_seconds.get(key, _QUEUE_SECONDS), _MOST_LEAD_SECONDS)
        with torch.cuda.device(self._index):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda._sleep(int((lead_seconds + _QUEUE_SECONDS) * _LEAD_CYCLES_PER_SECOND))
            start.record()
            began = time.perf_counter()
            for call in calls:
                call()
            self._queue_seconds[key] = (time.perf_counter() - began) / len(calls)
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3

    def evictor(self) -> Call:
        if self._zeros is None:
            with self._memory():
                count = _SWEPT_CACHES * self._cache_bytes // 4
                self._zeros = torch.zeros(count, dtype=torch.float32, device=self._place)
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
def _settings(tf32: bool) -> Iterator[None]:
    """They belong to the whole process, so they are borrowed and given back. cuDNN's default is TF32."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    theirs = cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32
    cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = True, tf32, tf32
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = theirs
