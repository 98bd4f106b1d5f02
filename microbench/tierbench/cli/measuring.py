"""The commands that measure this machine or a fleet, and write results files."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Argument, Context, Option

import tierbench
from tierbench.cli import options, parsing, printing
from tierbench.cli.options import StrList, api_keywords, list_option, seconds_option
from tierbench.errors import InputError, UnsavedError
from tierbench.wording import plural

if TYPE_CHECKING:
    from tierbench.features.fleet.document import Fleet
    from tierbench.results import Record, Results, Roof

_log = logging.getLogger("tierbench")


def run(
    ctx: Context,
    models: StrList = options.OPTIONAL_MODEL,
    output: str = options.output("DIR", "The folder to write in.", default="out"),
    backends: StrList = options.BACKENDS,
    precisions: StrList = options.PRECISIONS,
    threads: StrList = options.THREADS,
    cpus: StrList = options.CPUS,
    batches: StrList = options.BATCHES,
    caches: StrList = options.CACHES,
    inputs: StrList = options.INPUTS,
    dims: StrList = options.DIMS,
    values: StrList = options.VALUES,
    data: str | None = options.DATA,
    labels: str | None = options.LABELS,
    preprocessing: str | None = options.PREPROCESSING,
    limit: int | None = options.LIMIT,
    budget_seconds: float | None = options.budget("30 s, and at least 20 rounds"),
    meter: Path | None = options.METER,
    timeout_seconds: float | None = options.TIMEOUT,
    seed: int | None = options.SEED,
    resume: bool = options.RESUME,
    as_json: bool = options.JSON,
) -> int:
    """Measure everything, from peaks to networks, and write a report."""
    return _measure(ctx, tierbench.run, *(models or ()))


def roofs(
    ctx: Context,
    backends: StrList = options.BACKENDS,
    precisions: StrList = options.PRECISIONS,
    threads: StrList = options.THREADS,
    cpus: StrList = options.CPUS,
    budget_seconds: float | None = options.budget("10 s, and at least 10 rounds"),
    meter: Path | None = options.METER,
    timeout_seconds: float | None = options.TIMEOUT,
    seed: int | None = options.SEED,
    output: str | None = options.OUTPUT,
    resume: bool = options.RESUME,
    as_json: bool = options.JSON,
) -> int:
    """Measure peak compute, the clock, and memory bandwidth and latency."""
    return _measure(ctx, tierbench.roofs)


def kernels(
    ctx: Context,
    model: str | None = options.OPTIONAL_MODEL,
    gemms: StrList = options.GEMMS,
    shapes: StrList = options.SHAPES,
    problems: StrList = options.PROBLEMS,
    algorithms: StrList = options.ALGORITHMS,
    tune_trials: int | None = options.TUNE,
    caches: StrList = options.CACHES,
    backends: StrList = options.BACKENDS,
    precisions: StrList = options.PRECISIONS,
    threads: StrList = options.THREADS,
    cpus: StrList = options.CPUS,
    batches: StrList = options.BATCHES,
    contexts: StrList = options.CONTEXTS,
    inputs: StrList = options.INPUTS,
    dims: StrList = options.DIMS,
    values: StrList = options.VALUES,
    budget_seconds: float | None = options.budget("20 s"),
    meter: Path | None = options.METER,
    timeout_seconds: float | None = options.TIMEOUT,
    seed: int | None = options.SEED,
    output: str | None = options.OUTPUT,
    resume: bool = options.RESUME,
    as_json: bool = options.JSON,
) -> int:
    """Time GEMM and convolution kernels against the roofline.

    Their shapes come from MODEL, --gemm, --shapes and --problem, or else from a built-in list.
    """
    return _measure(ctx, tierbench.kernels, model)


def layers(
    ctx: Context,
    models: list[str] = options.MODEL,
    backends: StrList = options.BACKENDS,
    precisions: StrList = options.PRECISIONS,
    threads: StrList = options.THREADS,
    cpus: StrList = options.CPUS,
    batches: StrList = options.BATCHES,
    provider: str | None = options.PROVIDER,
    inputs: StrList = options.INPUTS,
    dims: StrList = options.DIMS,
    values: StrList = options.VALUES,
    budget_seconds: float | None = options.BUDGET,
    meter: Path | None = options.METER,
    timeout_seconds: float | None = options.TIMEOUT,
    seed: int | None = options.SEED,
    output: str | None = options.OUTPUT,
    resume: bool = options.RESUME,
    as_json: bool = options.JSON,
) -> int:
    """Time each layer inside a network, and its kernels alone."""
    return _measure(ctx, tierbench.layers, *models, min_tier=2)


def network(
    ctx: Context,
    models: list[str] = options.MODEL,
    backends: StrList = options.BACKENDS,
    precisions: StrList = options.PRECISIONS,
    threads: StrList = options.THREADS,
    cpus: StrList = options.CPUS,
    batches: StrList = options.BATCHES,
    inputs: StrList = options.INPUTS,
    dims: StrList = options.DIMS,
    values: StrList = options.VALUES,
    streams: StrList = options.STREAMS,
    provider: str | None = options.PROVIDER,
    sustain_seconds: float | None = options.SUSTAIN,
    loadgen: StrList = options.LOADGEN,
    data: str | None = options.DATA,
    labels: str | None = options.LABELS,
    preprocessing: str | None = options.PREPROCESSING,
    limit: int | None = options.LIMIT,
    quantize: bool = options.QUANTIZE,
    save_quantized: str | None = Option(None, metavar="ONNX", help="Quantize, and save the int8 copy here."),
    budget_seconds: float | None = options.BUDGET,
    meter: Path | None = options.METER,
    timeout_seconds: float | None = options.TIMEOUT,
    seed: int | None = options.SEED,
    output: str | None = options.OUTPUT,
    resume: bool = options.RESUME,
    as_json: bool = options.JSON,
) -> int:
    """Measure whole networks: speed, memory, energy and accuracy."""
    return _measure(ctx, tierbench.network, *models, min_tier=3)


def calibrate(
    ctx: Context,
    output: str | None = options.output("FILE", "The profile to write. By default profile.json."),
    backends: StrList = options.BACKENDS,
    precisions: StrList = list_option("--precision", "Such as fp32,int8,binary. By default fp32."),
    threads: StrList = options.THREADS,
    cpus: StrList = options.CPUS,
    provider: str | None = options.PROVIDER,
    budget_seconds: float | None = options.budget("180 s for each backend, precision and thread count"),
    meter: Path | None = options.METER,
    timeout_seconds: float | None = options.TIMEOUT,
    seed: int | None = options.SEED,
    resume: bool = options.RESUME,
    kit: Path | None = Option(None, metavar="DIR", help="Write the cases as files, for a vendor to time."),
    proxies: StrList = Option(
        None, "--proxy", metavar="ONNX", help="Add a proxy to the kit. May be repeated."
    ),
    cases: int | None = Option(None, metavar="N", help="Put only this many cases in the kit."),
    as_json: bool = options.JSON,
) -> int:
    """Measure a profile of this machine, for `predict` to use."""
    if kit is None:
        ctx.params["output"] = "profile.json" if output is None else output
        return _measure(ctx, tierbench.calibrate, min_tier=3)
    manifest: Any = printing.call_with_progress(ctx, tierbench.calibrate)
    printing.print_document(ctx, manifest, lambda *_: ())
    megabytes = f"{manifest.size_bytes / 1e6:,.1f}"
    _log.warning("wrote %s: %s, %s MB", kit, plural(len(manifest.cases), "case"), megabytes)
    _log.warning("its README.md tells the vendor how to time it; give what comes back to `tierbench import`")
    return 0


def fleet(
    ctx: Context,
    arguments: StrList = Argument(
        None, metavar="SUITE MODEL", help="roofs, kernels, network or calibrate. By default kernels."
    ),
    scheduler: str | None = Option(None, metavar="ADDRESS", help="A Dask scheduler's address, or its file."),
    local: int | None = Option(None, metavar="N", help="Start N nodes on this machine instead, as a trial."),
    shard: bool = Option(False, "--shard", help="Split the suite's cases among identical hosts."),
    hosts: StrList = list_option("--host", "Use only these hosts, by name or by a pattern such as gpu-*."),
    workers: int | None = Option(None, metavar="N", help="Wait for this many Dask workers. By default 1."),
    slower_percent: float | None = Option(
        None,
        "--slower",
        metavar="PERCENT",
        parser=parsing.percent,
        help="Report a host this much slower than identical ones. By default 10.",
    ),
    patience_seconds: float | None = seconds_option(
        "--patience", "Drop a host after this long with no answer. By default 60."
    ),
    stall_seconds: float | None = seconds_option(
        "--stall", "Drop a host after this long with no progress. By default 1800."
    ),
    output: str = options.output("DIR", "The folder to write in.", default="fleet"),
    gemms: StrList = options.GEMMS,
    shapes: StrList = options.SHAPES,
    problems: StrList = options.PROBLEMS,
    algorithms: StrList = options.ALGORITHMS,
    tune_trials: int | None = options.TUNE,
    caches: StrList = options.CACHES,
    backends: StrList = options.BACKENDS,
    precisions: StrList = options.PRECISIONS,
    threads: StrList = options.THREADS,
    cpus: StrList = options.CPUS,
    batches: StrList = options.BATCHES,
    inputs: StrList = options.INPUTS,
    dims: StrList = options.DIMS,
    values: StrList = options.VALUES,
    streams: StrList = options.STREAMS,
    provider: str | None = options.PROVIDER,
    sustain_seconds: float | None = options.SUSTAIN,
    loadgen: StrList = options.LOADGEN,
    data: str | None = options.DATA,
    labels: str | None = options.LABELS,
    preprocessing: str | None = options.PREPROCESSING,
    limit: int | None = options.LIMIT,
    quantize: bool = options.QUANTIZE,
    budget_seconds: float | None = options.budget("the suite's, for each host or shard"),
    timeout_seconds: float | None = options.TIMEOUT,
    seed: int | None = options.SEED,
    as_json: bool = options.JSON,
) -> int:
    """Run a suite on a Dask cluster, and name its slow hosts.

    The flags from --gemm on are those of the suite's own command.
    """
    from tierbench.features.fleet import view

    suite, *models = arguments or ["kernels"]
    _refuse_options_of_other_suites(ctx, suite)
    folder, hint = Path(output), "{} says what is kept and what is missing"
    found = printing.call_with_progress(
        ctx, tierbench.fleet, suite, *models, interrupt_hint=hint, path=folder / "summary.json"
    )
    remarks = [*view.conclusions(found), *view.cautions(found)]
    printing.print_document(ctx, found, view.fleet_view, remarks)
    return _fleet_exit_status(found)


def _measure(
    ctx: Context, function: Callable[..., Any], *models: str | None, min_tier: int | None = None
) -> int:
    """Calls a measuring function, prints its results and returns the exit status.

    With `min_tier`, it succeeds only if a case of that tier or a higher one was timed. The `run` command
    writes a folder, and prints only a summary.
    """
    from tierbench.features.benchmark.view import summary_view
    from tierbench.features.calibrate.view import profile_view

    output = api_keywords(ctx).get("output")
    view, paths = profile_view, [output]
    if ctx.info_name == "run":
        view, paths = summary_view, [Path(str(output), name) for name in ("results.json", "report.html")]
    modified_before = {path: _modified_ns(path) for path in paths}
    hint = "the finished rounds are in {}, and --resume carries on from them" if paths[0] else ""
    try:
        results = printing.call_with_progress(ctx, function, *models, interrupt_hint=hint, path=paths[0])
    except UnsavedError as error:
        printing.print_document(ctx, error.results, view, error.results.warnings, paths=())
        raise
    # Resuming a run that had already finished writes nothing.
    written = [path for path in paths if _modified_ns(path) != modified_before[path]]
    printing.print_document(ctx, results, view, results.warnings, written)
    return _exit_status(results, min_tier)


def _modified_ns(path: Path | None) -> int | None:
    try:
        return path.stat().st_mtime_ns if path else None
    except OSError:
        return None


def _exit_status(results: "Results", min_tier: int | None) -> int:
    """Returns 0 on success, 1 if a case failed, 2 if none can run, or 3 if the machine was too busy."""
    entries: list[Record | Roof] = [*results.records, *results.roofs]
    probed = [(roof.backend, roof.isa, roof.cpus) for roof in results.roofs]
    entries += [point for point in results.scaling if (point.backend, point.isa, point.cpus) not in probed]
    if failed := [each for each in entries if each.status == "failed" and getattr(each, "tier", 0) != 2]:
        first = f"{failed[0].name} on {failed[0].backend}: {failed[0].reason}"
        return printing.fail(1, f"{len(failed)} failed; the first is {first}")
    if min_tier:
        entries = [record for record in results.records if record.tier >= min_tier]
    requested = entries if min_tier or not results.records else results.records
    disturbed = [entry for entry in requested if entry.status == "disturbed"]
    if disturbed and not any(entry.status in ("ok", "inexact") for entry in requested):
        return printing.fail(3, f"{disturbed[0].name} on {disturbed[0].backend}: {disturbed[0].reason}")
    if any(entry.status in ("ok", "inexact") for entry in entries):
        return 0
    # The reason for a skipped case comes first, because it names something that the user can supply.
    entries.sort(key=lambda entry: entry.status != "skipped")
    reasons = [f"{entry.backend}: {entry.reason}" for entry in entries]
    reasons += [f"{entry.spec}: {entry.reason}" for entry in results.backends if entry.reason]
    return printing.fail(2, f"no case can run: {next(iter(reasons), 'these backends have no roof probes')}")


def _refuse_options_of_other_suites(ctx: Context, suite: str) -> None:
    from inspect import signature

    from tierbench.features.fleet.jobs import keywords_of

    keywords, accepted = api_keywords(ctx), keywords_of(suite) | signature(tierbench.fleet).parameters.keys()
    for param in ctx.command.params:
        if param.name in keywords and param.name not in accepted:
            raise InputError(f"{param.opts[0]}: `{suite}` has no such flag; leave it out")


def _fleet_exit_status(found: "Fleet") -> int:
    if faulty := found.troubled or [host for host in found.fleet if host.failed]:
        why = faulty[0].reason or faulty[0].first_failure or faulty[0].status
        count = f"{len(faulty)} of {len(found.fleet)}"
        return printing.fail(1, f"{count} hosts had trouble; on {faulty[0].name}, {why}")
    if any(host.timed for host in found.fleet):
        return 0
    if any(host.disturbed for host in found.fleet):
        return printing.fail(3, "the hosts were too busy to give a reliable time; measure again")
    return printing.fail(2, "no case can run; the hosts' results say why")
