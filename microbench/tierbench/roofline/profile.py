"""The devices that a results file describes: one for each of its backends and thread counts."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from tierbench.errors import DeviceError, InputError, Message
from tierbench.graph import Graph
from tierbench.graph.precisions import unpacks_to_int8
from tierbench.graph.retyping import retype, widen_small_floats
from tierbench.results import Basis, Results
from tierbench.results.costs import CostModel, Disturbance
from tierbench.results.predictions import Prediction
from tierbench.results.statistics import BUSY_SHARE
from tierbench.roofline.bound import (
    BackendKey,
    Ceilings,
    backend_key,
    ceilings_for,
    step_bounds,
    total_bound,
    wider_precisions,
)
from tierbench.roofline.costs.estimating import ceilings_of, estimate, nearest_model
from tierbench.roofline.costs.features import unknown_features
from tierbench.roofline.device import (
    bound_fields,
    ideal_steps,
    planned_layer,
    prediction_of,
    qutibench_seconds,
    winograd_notes,
)
from tierbench.runtimes.registry import runtime_names
from tierbench_kernels.backend import TF32
from tierbench_kernels.precision import SMALL_FLOATS

ROOFS_ONLY = "roofs give a bound only; for an estimate, run `tierbench calibrate -o FILE` on that machine"
_KIT_ROOFS = "a kit's roofs are the best rates that its cases reached, so a network may beat their bound"
_MAX_OTHER_PROGRAMS_CPU_SHARE = 0.9


@dataclass(frozen=True)
class ProfiledDevice:
    """One backend on one thread count, with its measured roofs and any cost models."""

    name: str
    backend: str
    threads: int
    ceilings: Ceilings
    basis: Basis  # where the roofs come from
    cost_models: Sequence[CostModel] = ()
    on_accelerator: bool = False  # if true, the thread count does not matter
    memory_bytes: int | None = None  # of the host, or of the card

    @property
    def precisions(self) -> list[str]:
        probed = [name for name in self.ceilings.ops_per_second if name != TF32]
        return [model.precision for model in self.cost_models] or probed

    @property
    def is_calibrated(self) -> bool:
        return bool(self.cost_models)

    @property
    def on_library(self) -> bool:
        """Whether the backend is a library that runs whole networks itself, such as ONNX Runtime.

        Its cost models record this, so it is known even where the library is not installed.
        """
        calibrated = any(not (model.capabilities or model.reported) for model in self.cost_models)
        return calibrated or self.backend.partition(":")[0] in runtime_names()

    @property
    def _is_kit(self) -> bool:
        return any(model.reported for model in self.cost_models)

    def peak(self, precision: str) -> float | None:
        """Returns the highest compute roof that the backend might use for a precision."""
        peaks = self.ceilings.ops_per_second
        wider = wider_precisions(precision) if self.on_library else ()
        return max(peaks.get(name, 0) for name in (precision, *wider)) if precision in peaks else None

    def kit_notes(self, precision: str) -> list[str]:
        """Returns notes on who reported a kit's times, or [] if tierbench measured the device itself."""
        reported = self._is_kit and nearest_model(self.cost_models, precision, self.threads).reported
        return [f"it is based on {reported.summary}", _KIT_ROOFS] if reported else []

    def missing_roof(self, precisions: str) -> str:
        """Returns a message on why these comma-separated precisions have no roof, and how to get one."""
        if self._is_kit:
            return f"its kit was not timed in {precisions}"
        command = "calibrate" if self.cost_models else "roofs"
        text = f"{self.name} lacks a roof; run `tierbench {command} --precision {precisions}` there"
        return Message(text, "no-roofs")

    def predict(self, graph: Graph) -> Prediction:
        if not self.on_accelerator:
            graph = widen_small_floats(graph)
        if self._is_kit and graph.precision == "fp32" and not graph.retyped and "fp32" not in self.precisions:
            # The vendor's SDK narrowed the kit's fp32 files, and would do the same to this one.
            graph = retype(graph, max(self.cost_models, key=lambda model: model.observations).precision)
        if refusal := self._refusal(graph):
            found = prediction_of(graph, self.name, status="unsupported", reason=refusal)
        elif not self.cost_models:
            found = self._bound(graph)
        elif small := _small_floats(graph):
            found = self._bound(graph, f"no estimate, as no device is calibrated in {small[0]}")
        else:
            found = self._estimate(graph)
        threads = None if self.on_accelerator else self.threads
        changes: dict[str, Any] = {"device": self.name, "backend": self.backend, "threads": threads}
        if found.status == "ok":
            changes |= self._final_bound_fields(graph, found)
        return found.model_copy(update=changes)

    def _refusal(self, graph: Graph) -> str | None:
        for name in _small_floats(graph):
            if name not in self.ceilings.ops_per_second:
                return no_roof_for(name)
        if self._is_kit and graph.macs and graph.precision not in self.precisions:
            return f"its kit was timed in {' and '.join(self.precisions)}, not in {graph.precision}"
        return None

    def _estimate(self, graph: Graph) -> Prediction:
        model = nearest_model(self.cost_models, graph.precision, self.threads)
        found = estimate(graph, model, self.ceilings, self.threads)
        if found.status != "ok":
            return found
        if _leaves_out_most(found):
            return self._bound(graph, f"no estimate, as too much is uncovered: {found.uncovered[-1].reason}")
        interval = None if found.uncovered else found.interval_seconds
        notes = [*found.notes, *self.kit_notes(graph.precision)]
        return found.model_copy(update={"interval_seconds": interval, "notes": notes})

    def _bound(self, graph: Graph, reason: str = ROOFS_ONLY) -> Prediction:
        steps, works = ideal_steps(graph, winograd_precisions=() if self.on_library else ("fp32",))
        bounds = step_bounds(works, self.ceilings, may_widen=self.on_library)
        layers = list(map(planned_layer, steps, bounds))
        fields = bound_fields(graph, total_bound(bounds), self.basis)
        return prediction_of(graph, self.name, winograd_notes(works), reason=reason, layers=layers, **fields)

    def _final_bound_fields(self, graph: Graph, found: Prediction) -> dict[str, Any]:
        """Returns the fields that complete a prediction's bound, or that clear it if a roof is missing."""
        peaks, levels = self.ceilings.ops_per_second, self.ceilings.levels
        needed = {
            # A library multiplies MatMulNBits' narrow weights as int8.
            "int8" if self.on_library and unpacks_to_int8(layer) else layer.precision
            for layer in graph.layers
            if layer.macs
        }
        lacking = ",".join(sorted(needed - peaks.keys()))
        if found.bound_seconds and not lacking:
            peak = peaks.get(graph.precision) if graph.macs else None
            formula_seconds = peak and qutibench_seconds(graph, peak, levels[-1].bytes_per_second)
            return {"bound_basis": self.basis, "qutibench_seconds": formula_seconds}

        missing = "no bound or estimate" if self.cost_models and not found.estimate_seconds else "no bound"
        if not lacking:
            cause = "nothing in it is counted" if levels else "a memory roof is missing"
            return {"reason": f"{missing}, as {cause}"}
        # A wider precision's roof would give a time that the device may well beat.
        return bound_fields(graph, None, self.basis) | {
            "reason": f"{missing}, as {self.missing_roof(lacking)}",
            "layers": [
                each.model_copy(update={"bound_seconds": None, "limit": None}) for each in found.layers
            ],
        }


def _small_floats(graph: Graph) -> list[str]:
    return [layer.precision for layer in graph.layers if layer.macs and layer.precision in SMALL_FLOATS]


def no_roof_for(arithmetic: str) -> str:
    """Returns the message for an accelerator's profile that has no fp8 or fp4 roof.

    A wider precision's roof cannot serve as the bound, because the card may run faster than it.
    """
    return (
        f"it has no {arithmetic} roof; give --device a file of `tierbench roofs --backend cuda`, "
        "the card's catalogue name or a TOML file"
    )


def _leaves_out_most(found: Prediction) -> bool:
    """Whether the cost model leaves out so many layers that its estimate says nothing about the network."""
    if not found.uncovered:
        return False
    priced = [layer for layer in found.layers if layer.estimate_seconds and layer.kind != "call"]
    if not priced or (found.estimate_seconds or 0) < (found.bound_seconds or 0):
        return True
    return 2 * sum(layer.ops for layer in priced) < sum(layer.ops for layer in found.layers)


def devices_of(
    name: str, results: Results, backends: Sequence[str], threads: Sequence[int | Literal["all"]]
) -> list[ProfiledDevice]:
    """Returns a device for each chosen backend and thread count.

    The default backends are the calibrated ones. A thread count of `all` means the largest in the file.
    """
    calibrated, probed = _calibrated_devices(name, results), _probed_devices(name, results)
    if not (calibrated or probed):
        raise DeviceError(f"{name}: has no roofs; give a file of `tierbench calibrate` or `roofs`")
    known = probed | calibrated
    chosen = list(calibrated or [backend for backend in probed if backend not in runtime_names()])
    if backends and "all" not in backends:
        chosen = [each for wanted in backends for each in _matching(wanted, known, results, name)]
    devices = []
    for backend in dict.fromkeys(chosen):
        own = known[backend]
        counts = sorted(own)
        if threads and not own[counts[0]].on_accelerator:
            counts = [max(own) if count == "all" else count for count in threads]
        for count in dict.fromkeys(counts):
            device = _device_for_threads(probed.get(backend, {}) | own, count)
            devices.append(replace(device, cost_models=own[min(own)].cost_models))
    return devices


def _matching(wanted: str, known: Iterable[str], results: Results, name: str) -> list[str]:
    """Returns the names in `known` that the --backend value `wanted` selects. Raises InputError if none."""
    plain, _, isa = wanted.partition(":")
    keys = (*map(backend_key, results.roofs), *map(backend_key, results.cost_models))
    own = [key for key in keys if key.backend == plain]
    isas = {name for key in own for name in (key.isa, _variant(key, results))}
    found = [
        each for each in known if wanted in (each, each.partition(":")[0]) or (each == plain and isa in isas)
    ]
    if not found:
        raise InputError(f"--backend {wanted}: {name} has only {', '.join(known)}")
    return found


def _device_for_threads(by_threads: dict[int, ProfiledDevice], threads: int) -> ProfiledDevice:
    """Returns the device for a thread count.

    If the file lacks that count, the roofs are scaled from the next lower count, or else from the lowest.
    """
    nearest = by_threads[max((count for count in by_threads if count <= threads), default=min(by_threads))]
    if nearest.threads == threads:
        return nearest
    ceilings = nearest.ceilings.scaled(threads / nearest.threads)
    return replace(nearest, threads=threads, ceilings=ceilings, basis="estimated")


def _device(name: str, label: str, key: BackendKey, basis: Basis, results: Results) -> ProfiledDevice:
    """Returns a device with the file's roofs and memory size, and no cost model."""
    card = next((each for each in results.accelerators if each.device == key.device), None)
    owner = card or (results.host if key.device == "cpu" else None)
    memory_bytes = (owner and owner.memory_bytes) or None
    ceilings = ceilings_for(results.roofs, key)
    return ProfiledDevice(name, label, key.threads, ceilings, basis, (), card is not None, memory_bytes)


def _variant(key: BackendKey, results: Results) -> str | None:
    """Returns the text after the colon in --backend: a card's number, or an instruction set."""
    on_accelerator = any(each.device == key.device for each in results.accelerators)
    return key.device.removeprefix(f"{key.backend}:") if on_accelerator else key.isa


def _label(backend: str, variant: str | None, peers: Iterable[tuple[str, str | None]]) -> str:
    """Returns the backend's name, with its variant appended if the file has several."""
    variants = {other for name, other in peers if name == backend}
    return f"{backend}:{variant}" if len(variants) > 1 and variant else backend


def _with_disturbance(model: CostModel, results: Results) -> CostModel:
    """Adds the worst-case slowdown to a CPU cost model that was calibrated on a busy machine.

    A calibration that discarded no disturbed samples may include all the CPU time of other programs.
    """
    share = min(results.foreign_share or 0.0, _MAX_OTHER_PROGRAMS_CPU_SHARE)
    if model.disturbance or model.device != "cpu" or share <= BUSY_SHARE:
        return model
    return model.model_copy(update={"disturbance": Disturbance(slowdown=1 / (1 - share))})


def _calibrated_devices(name: str, results: Results) -> dict[str, dict[int, ProfiledDevice]]:
    """Returns the devices that have cost models, by backend and thread count."""
    peers = [
        (each.backend, each.provider or _variant(backend_key(each), results)) for each in results.cost_models
    ]
    groups: dict[str, list[CostModel]] = defaultdict(list)
    for model, peer in zip(results.cost_models, peers, strict=True):
        if unknown := unknown_features(model):
            raise DeviceError(
                f"{name}: prices {unknown[0]!r}, which this tierbench cannot count; "
                "the profile was edited or is of another version, so calibrate again"
            )
        groups[_label(*peer, peers)].append(_with_disturbance(model, results))

    def device(label: str, threads: int) -> ProfiledDevice:
        first, *_ = models = [model for model in groups[label] if model.threads == threads]
        basis: Basis = next((roof.basis for roof in results.roofs if roof.device == first.device), "measured")
        probed = _device(name, label, backend_key(first), "imported" if first.reported else basis, results)
        rates = dict(probed.ceilings.as_probed().ops_per_second)
        for model in models:  # each has the roofs of its own precisions only
            rates |= model.ops_per_second
        ceilings = Ceilings(rates, ceilings_of(first).levels).raised_by(
            roof
            for roof in results.roofs
            if roof.source == "library" and backend_key(roof).shares_hardware(backend_key(first))
        )
        return replace(probed, ceilings=ceilings, cost_models=groups[label])

    return {label: {m.threads: device(label, m.threads) for m in models} for label, models in groups.items()}


def _probed_devices(name: str, results: Results) -> dict[str, dict[int, ProfiledDevice]]:
    """Returns the devices that have roofs, by backend and thread count. A library gets the CPU's roofs."""
    probes = [roof for roof in results.roofs if roof.source == "probe" and roof.work_per_second]
    bases = {backend_key(roof): roof.basis for roof in probes}
    peers = [(key.backend, _variant(key, results)) for key in bases]
    devices: dict[str, dict[int, ProfiledDevice]] = defaultdict(dict)
    for (key, basis), peer in zip(bases.items(), peers, strict=True):
        keys = {_label(*peer, peers): key}
        if key.device == "cpu":
            keys |= {library: key._replace(backend=library, isa=None) for library in runtime_names()}
        for label, each in keys.items():  # the first CPU set of a thread count is its default
            devices[label].setdefault(key.threads, _device(name, label, each, basis, results))
    return dict(devices)
