"""Runs a session under MLCommons LoadGen.

The figures are not MLPerf results, as MLCommons has not reviewed them.

One LoadGen sample is one whole batch, passed to `Session.run`, so its latency is the system latency.
"""

import importlib
import json
import math
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tierbench.errors import InputError
from tierbench.results.schema import Scenario
from tierbench.runtimes.session import Session
from tierbench_kernels.precision import Array

SCENARIOS = ("SingleStream", "Offline")
MAX_SAMPLES = 2_000_000  # LoadGen allocates every sample before it starts, at a few hundred bytes each
_MIN_QUERIES = 64  # the fewest from which its early stopping rule accepts a 90th percentile
_RATE_MARGIN = 1.25  # overstates the expected rate, so that the queries last the whole duration
_RECORD_MARK = ":::MLLOG "


def require_loadgen() -> Any:
    try:
        return importlib.import_module("mlperf_loadgen")
    except ImportError:
        raise InputError(
            "MLCommons LoadGen is not installed; run `pip install 'tierbench[mlperf]'`"
        ) from None


def run_loadgen(
    session: Session, batches: Sequence[Sequence[Array]], scenario: str, seconds: float, *, batch: int = 1
) -> Scenario:
    """Runs for at least `seconds`, on `batches` of `batch` inputs each, which LoadGen draws at random."""
    loadgen = require_loadgen()

    def run(index: int) -> None:
        session.run(batches[index])

    def attempt(samples_per_second: float) -> Mapping[str, Any]:
        return _run_test(
            loadgen, run, len(batches), _settings(loadgen, scenario, seconds, samples_per_second)
        )

    # LoadGen fixes the amount of work beforehand, from the speed it is told to expect.
    log = attempt(_RATE_MARGIN * _expected_rate(loadgen, run, seconds / 10))
    samples, rate = _samples_and_rate(log, scenario)
    if not log["result_min_duration_met"] and samples < MAX_SAMPLES:
        log = attempt(_RATE_MARGIN * rate)
    return _result(log, scenario, batch)


def _expected_rate(loadgen: Any, run: Callable[[int], None], seconds: float) -> float:
    """Returns the samples per second of a short trial.

    The trial runs under LoadGen, whose overhead can exceed a small model's time.
    """
    runs, start = 0, time.perf_counter()
    while not runs or time.perf_counter() - start < seconds:  # warms up, and sizes the trial
        run(0)
        runs += 1
    settings = _settings(loadgen, "Offline", seconds, runs / (time.perf_counter() - start))
    return float(_run_test(loadgen, run, 1, settings)["result_samples_per_second"])


def _settings(loadgen: Any, scenario: str, seconds: float, samples_per_second: float) -> Any:
    samples_per_second = min(samples_per_second, MAX_SAMPLES / seconds)
    settings = loadgen.TestSettings()
    settings.scenario = getattr(loadgen.TestScenario, scenario)
    settings.mode = loadgen.TestMode.PerformanceOnly
    settings.min_duration_ms = math.ceil(seconds * 1000)
    if scenario == "Offline":
        settings.offline_expected_qps = samples_per_second
        settings.min_query_count = 1
    else:
        settings.single_stream_expected_latency_ns = 1e9 / samples_per_second
        settings.min_query_count = _MIN_QUERIES
        settings.max_duration_ms = 2 * settings.min_duration_ms
    return settings


def _run_test(loadgen: Any, run: Callable[[int], None], samples: int, settings: Any) -> dict[str, Any]:
    """Runs one test, and returns the values in its detailed log by key."""
    failures: list[BaseException] = []

    def issue(query: Sequence[Any]) -> None:
        # LoadGen waits for every sample and cannot unwind an exception, so any is raised after the test.
        for sample in query:
            try:
                if not failures:
                    run(sample.index)
            except BaseException as error:
                failures.append(error)
            loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(sample.id, 0, 0)])

    with tempfile.TemporaryDirectory(prefix="tierbench-loadgen-") as folder:
        logging = loadgen.LogSettings()
        logging.log_output.outdir = folder
        logging.enable_trace = False
        system = loadgen.ConstructSUT(issue, lambda: None)
        library = loadgen.ConstructQSL(samples, samples, lambda _: None, lambda _: None)
        try:
            # By default an audit.config in the working folder would override the settings.
            loadgen.StartTestWithLogSettings(system, library, settings, logging, f"{folder}/audit.config")
        finally:
            loadgen.DestroyQSL(library)
            loadgen.DestroySUT(system)
        if failures:
            raise failures[0]
        lines = Path(folder, "mlperf_log_detail.txt").read_text(errors="replace").splitlines()
    records = (json.loads(line.removeprefix(_RECORD_MARK)) for line in lines if line.startswith(_RECORD_MARK))
    return {record["key"]: record["value"] for record in records}


def _samples_and_rate(log: Mapping[str, Any], scenario: str) -> tuple[int, float]:
    if scenario == "Offline":
        return log["generated_samples_per_query"], log["result_samples_per_second"]
    samples = log["result_query_count"]
    # The rate with overhead counts the gaps between queries, and a lone query has none.
    return samples, log[f"result_qps_{'with' if samples > 1 else 'without'}_loadgen_overhead"]


def _result(log: Mapping[str, Any], scenario: str, batch: int) -> Scenario:
    samples, rate = _samples_and_rate(log, scenario)
    reasons = []
    if not log["result_min_duration_met"]:
        reasons.append("its queries ran out before the time was up")
    if not (log["result_min_queries_met"] and log.get("early_stopping_met", True)):
        reasons.append(
            f"it needs {_MIN_QUERIES} queries for a 90th percentile, and {samples} ran; give it longer"
        )
    valid = log["result_validity"] == "VALID"
    if not valid and not reasons:
        reasons.append(log.get("result_invalid_reason", "LoadGen gave no reason").strip())
    latencies = {
        f"p{percent}_seconds": log[f"result_{percent}.00_percentile_latency_ns"] / 1e9
        for percent in (50, 90, 99)
        if scenario != "Offline"  # where a sample's latency is just its place in the queue
    }
    return Scenario(
        name=scenario,
        reason="; ".join(reasons) or None,
        valid=valid,
        inputs=samples * batch,
        inputs_per_second=rate * batch,
        **latencies,
    )
