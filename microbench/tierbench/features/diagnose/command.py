"""`diagnose`: explains why a network is slow, on this machine or on a device that a file describes."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tierbench.errors import InputError
from tierbench.features.diagnose.causes import BATCH_FACTOR
from tierbench.features.diagnose.document import Diagnoses, Diagnosis, Undiagnosed
from tierbench.features.diagnose.measured import case_of, diagnose_results
from tierbench.features.diagnose.predicted import diagnose_generation, diagnose_prediction
from tierbench.features.diagnose.probes import CHAIN_NAMES, aligned, overhead_chain
from tierbench.features.diagnose.view import diagnoses_view
from tierbench.features.modules import Module, takes_modules, with_own_runtimes
from tierbench.features.predict.command import DeviceChoice, device_files, read_devices
from tierbench.features.predict.language import (
    DIAGNOSE_CONTEXTS,
    generations,
    language_model_configs,
    phase_models,
)
from tierbench.features.recording import ResultsWriter, measure
from tierbench.features.saving import JSON_OR_PAGE, open_output, save_document, selected_files
from tierbench.features.settings import OnProgress, Settings, budget, checked
from tierbench.measure.backends import chosen_host
from tierbench.measure.models import Model, PathLike, Values, load_models, require_one
from tierbench.measure.request import ProblemToTime, Request, is_product
from tierbench.plan.steps import ideal_footprint_bytes
from tierbench.results import Record, Results
from tierbench.results.predictions import Case, Generation
from tierbench.roofline.device import Device, with_memory_fit
from tierbench.roofline.profile import ProfiledDevice
from tierbench.scratch import scratch_folder
from tierbench_kernels.precision import LAYER_PRECISIONS, NETWORK_PRECISIONS

if TYPE_CHECKING:
    from typing_extensions import Unpack

_BACKENDS = ("native", "onnxruntime")
_NARROWER_PRECISION = {"fp32": "int8", "fp16": "int8", "bf16": "int8", "int8": "int4-int8"}
_BUDGET_SECONDS = 30.0
_ROUNDS = 10
# A larger batch with more MACs than this would use most of the budget, so its time is estimated instead.
_MAX_BATCHED_MACS = 2 * 10**9


@takes_modules
def diagnose(
    model: PathLike | Module,
    *,
    device: DeviceChoice | Sequence[DeviceChoice] = (),
    backends: Sequence[str] = (),
    precisions: Sequence[str] = (),
    batches: Sequence[int] = (),
    contexts: Sequence[int] = (),
    example_inputs: object = None,
    inputs: Mapping[str, tuple[int, ...]] | None = None,
    dims: Mapping[str, int] | None = None,
    values: Values | None = None,
    budget_seconds: float | None = None,
    output: PathLike | None = None,
    progress: OnProgress = None,
    **settings: Unpack[Settings],
) -> Diagnoses:
    """Rank a network's layers by time lost, name each one's cause, and say what would help.

    It measures here for 30 seconds or 10 rounds, unless `device` is given as for `predict`. Every combination
    of the lists is diagnosed. Without `backends`, the first that runs most of the model is diagnosed,
    and the rest appear as remedies. A language model's prefill and decode are diagnosed separately, at
    `contexts`.
    """
    budgets = [] if budget_seconds is None else ["budget"]
    if device and (given := [*checked(settings).keys() - {"threads"}, *budgets]):
        flag = min(given).removesuffix("_seconds")
        raise InputError(f"--{flag} is for measuring, and with --device nothing is measured; leave one out")
    llm_configs = language_model_configs([model], contexts, inputs, dims, values)
    if not llm_configs:
        allowed_precisions = LAYER_PRECISIONS if device else NETWORK_PRECISIONS
        models = load_models([model], inputs, dims, precisions, batches, values, allowed_precisions)
    else:
        models = [] if device else [each for _, each in phase_models(model, precisions, batches, contexts)]
    require_one(model, models, "diagnose")
    output_file = open_output(
        output, [model, settings.get("meter"), *device_files(device), *selected_files(backends)], JSON_OR_PAGE
    )
    if device:
        devices, all_devices = read_devices(device, backends, settings.get("threads", ()))
        found = _diagnose_by_predicting(models, devices, all_devices)
        for llm, each, case in generations(
            llm_configs, devices, precisions, batches, contexts, DIAGNOSE_CONTEXTS
        ):
            found.generations.append(diagnose_generation(llm, each, case, _other_backends(each, all_devices)))
    else:
        request = Request(
            backends=backends or with_own_runtimes(_BACKENDS, models),
            **budget(budget_seconds, _BUDGET_SECONDS, _ROUNDS),
            **checked(settings),
        )
        found = _diagnose_by_measuring(models, request, progress)
    if not backends:
        found = _keep_first_backend(found)
    save_document(found, output_file, diagnoses_view)
    return found


def _variants(model: Model, precisions: Sequence[str]) -> list[Model]:
    """Returns the model in the other precisions, and then with a larger batch if it has a batch axis."""
    specs = [dataclasses.replace(model.spec, retyped=name) for name in precisions if name != model.precision]
    specs.append(dataclasses.replace(model.spec, batch=BATCH_FACTOR * model.graph.batch))
    variants = []
    for spec in specs:
        with contextlib.suppress(InputError):
            variants.append(Model(dataclasses.replace(spec.graph(), name=model.graph.name), spec))
    return variants


def _diagnose_by_measuring(models: Sequence[Model], request: Request, progress: OnProgress) -> Diagnoses:
    host = chosen_host(request.cpus, request.threads)
    thread_counts = {host.threads if count == "all" else count for count in request.threads or ["all"]}
    variants = [
        variant
        for model in models
        for variant in _variants(model, [_NARROWER_PRECISION.get(model.precision, model.precision)])
        if variant.graph.batch == model.graph.batch or variant.graph.macs <= _MAX_BATCHED_MACS
    ]
    with scratch_folder() as folder:
        request = dataclasses.replace(
            request,
            threads=sorted(thread_counts | {1}),
            models=models,
            runs=[*models, *variants, *load_models(_write_overhead_chains(folder))],
            subjects=[subject for model in models for subject in _alignment_pairs(model)],
        )
        results = measure("diagnose", request, progress, ResultsWriter())
    requested_models = {(model.graph.digest, model.retyped) for model in models}
    network_records = [
        record
        for record in results.records
        if record.tier == 3
        and (record.threads in thread_counts or record.accelerator)
        and (record.problem["digest"], record.retyped) in requested_models
    ]
    found = diagnose_results(results)
    return Diagnoses(
        diagnoses=[found[whole.key] for whole in network_records if whole.key in found],
        undiagnosed=[_undiagnosed(whole, results) for whole in network_records if whole.key not in found],
        measurements=results,
    )


def _write_overhead_chains(folder: Path) -> Iterator[str]:
    for kind, name in CHAIN_NAMES.items():
        path = folder / f"{name}.onnx"
        path.write_bytes(overhead_chain(kind).model(seed=0).SerializeToString())
        yield os.fspath(path)


def _alignment_pairs(model: Model) -> Iterator[ProblemToTime]:
    """Yields each problem that may fill its tiles badly, and a copy that is rounded up to fill them."""
    for layer in model.graph.layers:
        for work in layer.work:
            problem = dataclasses.replace(work.problem, epilogue=None)
            if is_product(problem) and (padded := aligned(problem)) != problem:
                yield ProblemToTime(layer.name, problem, model.graph.batch)
                yield ProblemToTime(f"{layer.name}, aligned", padded, model.graph.batch)


def _undiagnosed(whole: Record, results: Results) -> Undiagnosed:
    fallback = "its layers could not be timed" if whole.bound_seconds else "it has no bound to compare with"
    return Undiagnosed(
        **dict(case_of(whole, results)),
        status=whole.status if whole.status in ("failed", "disturbed") else "unsupported",
        reason=whole.reason or fallback,
    )


def _diagnose_by_predicting(
    models: list[Model], devices: list[Device], all_devices: list[Device]
) -> Diagnoses:
    """Diagnoses each model on each of `devices`, from predictions.

    `all_devices` has every backend and thread count in the same results files, which are tried as remedies.
    """
    devices = [each for each in devices if getattr(each, "arrangement", None) != "dataflow"]
    diagnoses, undiagnosed = [], []
    for model in models:
        offered = [name for device in devices for name in device.precisions]
        variants = _variants(model, list(dict.fromkeys(offered)))
        needed_bytes = ideal_footprint_bytes(model.graph)
        for device in sorted(devices, key=lambda each: model.precision not in each.precisions):
            prediction = with_memory_fit(device.predict(model.graph), needed_bytes, device)
            if not prediction.bound_seconds:
                case = prediction.model_dump(include=set(Case.model_fields))
                undiagnosed.append(Undiagnosed(**case, reason=prediction.reason or "it has no bound"))
                continue
            peers = [each.predict(model.graph) for each in all_devices if each.name == device.name]
            for each in (device, *_other_backends(device, all_devices)):
                own = [model.precision] * (each is device)  # for the larger batch
                peers += [each.predict(r.graph) for r in variants if r.precision in (*own, *each.precisions)]
            diagnoses.append(diagnose_prediction(prediction, model.graph, device, peers))
    return Diagnoses(diagnoses=diagnoses, undiagnosed=undiagnosed)


def _other_backends(device: Device, all_devices: Sequence[Device]) -> list[Device]:
    """Returns the other backends that the same results file has on the same CPUs."""
    if not isinstance(device, ProfiledDevice) or device.on_accelerator:
        return []
    return [
        each
        for each in all_devices
        if isinstance(each, ProfiledDevice) and not each.on_accelerator and each.backend != device.backend
        if (each.name, each.threads) == (device.name, device.threads)
    ]


def _mostly_falls_back(whole: Record) -> bool:
    """Whether most of a network's time goes on steps that its backend handed to another."""
    handed_seconds = sum(step.seconds for step in whole.steps if step.fallback)
    return 2 * handed_seconds > sum(step.seconds for step in whole.steps)


def _keep_first_backend(found: Diagnoses) -> Diagnoses:
    """Keeps one backend's diagnosis of each case, and drops "unsupported" if another backend ran it."""

    def case_key(each: Case) -> tuple[object, ...]:
        return each.device, each.digest, each.retyped, each.threads

    results = found.measurements
    records = [each for each in results.records if _mostly_falls_back(each)] if results else []
    delegating = {(*case_key(case_of(each, results)), each.backend) for each in records if results}

    def preference(each: Diagnosis) -> tuple[bool, bool]:
        return each.bound_only, (*case_key(each), each.backend) in delegating

    first: dict[tuple[object, ...], Diagnosis] = {}
    for diagnosis in sorted(found.diagnoses, key=preference):
        first.setdefault(case_key(diagnosis), diagnosis)
    undiagnosed = [
        each for each in found.undiagnosed if each.status != "unsupported" or case_key(each) not in first
    ]

    def generation_key(each: Generation) -> tuple[object, ...]:
        return each.device, each.threads, each.precision, each.batch, each.context

    estimated = {generation_key(each) for each in found.generations if each.decode.estimate_seconds}
    shown = [
        each
        for each in found.generations
        if each.decode.estimate_seconds or generation_key(each) not in estimated
    ]
    changed = {"diagnoses": list(first.values()), "undiagnosed": undiagnosed, "generations": shown}
    return found.model_copy(update=changed)
