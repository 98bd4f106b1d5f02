"""The commands that describe, predict, explain, compare and export."""

import json
import logging
import os
import sys
from pathlib import Path

from typer import Argument, Context, Option

import tierbench
from tierbench.cli import options, parsing, printing
from tierbench.cli.options import StrList, api_keywords, list_option, seconds_option
from tierbench.errors import InputError

_log = logging.getLogger("tierbench")


def backends(ctx: Context, output: str | None = options.OUTPUT, as_json: bool = options.JSON) -> None:
    """List the backends that run here, and why the others cannot."""
    from tierbench.features.listing.view import backends_view

    printing.print_document(ctx, tierbench.backends(**api_keywords(ctx)), backends_view)


def inspect(
    ctx: Context,
    model: str = options.MODEL,
    precision: str | None = Option(None, metavar="NAME", help="Count bytes as if it had this precision."),
    batch: int | None = options.BATCH,
    inputs: StrList = options.INPUTS,
    dims: StrList = options.DIMS,
    values: StrList = options.VALUES,
    output: str | None = options.OUTPUT,
    as_json: bool = options.JSON,
) -> None:
    """Count a network's operations and bytes, layer by layer."""
    from tierbench.features.listing.view import inspection_view

    printing.print_document(ctx, tierbench.inspect(model, **api_keywords(ctx)), inspection_view)


def predict(
    ctx: Context,
    models: list[str] = options.MODEL,
    device: StrList = options.REQUIRED_DEVICES,
    backends: StrList = options.BACKENDS,
    precisions: StrList = options.PRECISIONS,
    threads: StrList = options.THREADS,
    batches: StrList = options.BATCHES,
    contexts: StrList = options.CONTEXTS,
    inputs: StrList = options.INPUTS,
    dims: StrList = options.DIMS,
    values: StrList = options.VALUES,
    output: str | None = options.OUTPUT_OR_PAGE,
    as_json: bool = options.JSON,
) -> int:
    """Predict a network's time on any device, without running it."""
    from tierbench.features.predict.view import predictions_view, warnings_of

    found = tierbench.predict(*models, **api_keywords(ctx))
    printing.print_document(ctx, found, predictions_view, warnings_of(found))
    if any(each.bound_seconds or each.estimate_seconds for each in found.predictions):
        return 0
    if any(each.status == "ok" for each in found.generations):
        return 0
    return printing.fail(2, f"nothing can be predicted: {(found.predictions or found.generations)[0].reason}")


def diagnose(
    ctx: Context,
    model: str = options.MODEL,
    device: StrList = options.DEVICES,
    backends: StrList = options.BACKENDS,
    precisions: StrList = options.PRECISIONS,
    threads: StrList = options.THREADS,
    cpus: StrList = options.CPUS,
    batches: StrList = options.BATCHES,
    contexts: StrList = options.CONTEXTS,
    inputs: StrList = options.INPUTS,
    dims: StrList = options.DIMS,
    values: StrList = options.VALUES,
    budget_seconds: float | None = options.BUDGET,
    timeout_seconds: float | None = options.TIMEOUT,
    seed: int | None = options.SEED,
    output: str | None = options.OUTPUT_OR_PAGE,
    as_json: bool = options.JSON,
) -> int:
    """Say why a network is slow, and what would help.

    It measures here, or with --device works from a prediction.
    """
    from tierbench.features.diagnose.view import diagnoses_view, warnings_of

    found = printing.call_with_progress(ctx, tierbench.diagnose, model)
    printing.print_document(ctx, found, diagnoses_view, warnings_of(found))
    if any(each.status == "failed" for each in found.undiagnosed):
        return 1
    if found.diagnoses or any(each.status == "ok" for each in found.generations):
        return 0
    status = 3 if any(each.status == "disturbed" for each in found.undiagnosed) else 2
    first = (found.undiagnosed or found.generations)[0]
    return printing.fail(status, f"nothing can be diagnosed: {first.reason}")


def sweep(
    ctx: Context,
    model: str = options.MODEL,
    board: str | None = Option(None, metavar="NAME", help="zcu104 (the default), kv260, ultra96 or pynq-z2."),
    luts: int | None = Option(None, metavar="N", help="The most LUTs to use. By default the board's."),
    brams: float | None = Option(None, metavar="N", help="The most 36 Kibit block RAMs to use."),
    dsps: int | None = Option(None, metavar="N", help="The most DSP slices to use."),
    pes: StrList = list_option("--pe", "Numbers of processing elements (PEs) to try.", parsing.integers),
    simds: StrList = list_option(
        "--simd", "Input widths of a PE to try, in bits per cycle.", parsing.integers
    ),
    weight_words: StrList = list_option(
        "--weight-words",
        "A PE's weight memory sizes. By default the model decides.",
        parsing.integers,
    ),
    precisions: StrList = list_option(
        "--precision", "binary, ternary or int8. Converts the model for timing."
    ),
    clock_mhz: float | None = Option(None, "--clock", metavar="MHZ", help="The clock speed to assume."),
    batch: int | None = options.BATCH,
    inputs: StrList = options.INPUTS,
    dims: StrList = options.DIMS,
    values: StrList = options.VALUES,
    timeout_seconds: float | None = seconds_option("--timeout", "Limit for all synthesis. By default 1800."),
    output: str | None = options.output("FILE", "Save as .json, or draw as .html, .png or .svg."),
    as_json: bool = options.JSON,
) -> None:
    """Find the fastest FPGA overlay that fits a board.

    Speed is estimated by the cycle model, and resources come from Yosys.
    """
    from tierbench.features.sweep import view

    hint = "the designs that Yosys finished are cached"
    found = printing.call_with_progress(ctx, tierbench.sweep, model, interrupt_hint=hint)
    printing.print_document(ctx, found, view.sweep_view, view.warnings_of(found))


def synth(
    ctx: Context,
    models: list[str] = Argument(metavar="MODEL", help="A model file, a built-in name, or saved statistics."),
    output: str | None = options.output("ONNX", "The proxy to write. By default proxy.onnx."),
    weights: StrList = list_option("--weight", "How often each MODEL runs. By default 1.", parsing.numbers),
    fraction: float | None = Option(
        None, metavar="SHARE", help="The share of the work kept. By default 0.1."
    ),
    seed: int | None = Option(None, metavar="N", help="The same seed gives the same file. By default 0."),
    batch: int | None = options.BATCH,
    inputs: StrList = options.INPUTS,
    dims: StrList = options.DIMS,
    values: StrList = options.VALUES,
    save_statistics: str | None = Option(None, metavar="JSON", help="Save statistics, to reuse as a MODEL."),
    validate: bool = Option(False, "--validate", help="Time workload and proxy. The flags below imply it."),
    backends: StrList = options.BACKENDS,
    threads: StrList = options.THREADS,
    cpus: StrList = options.CPUS,
    device: StrList = options.DEVICES,
    budget_seconds: float | None = options.budget("30 s, and at least 15 rounds"),
    timeout_seconds: float | None = options.TIMEOUT,
    report: str | None = Option(None, metavar="FILE", help="Save the validation: .html, .png, .svg, .json."),
    as_json: bool = options.JSON,
) -> int:
    """Make a small, shareable network that performs like a workload."""
    from tierbench.features.proxy.view import proxy_view, proxy_warnings

    proxy = printing.call_with_progress(ctx, tierbench.synth, *models)
    warnings = [*proxy_warnings(proxy), *(proxy.validation.warnings if proxy.validation else ())]
    paths = [proxy.path, proxy.statistics_path, api_keywords(ctx).get("report")]
    printing.print_document(ctx, proxy, proxy_view, warnings, paths)
    return int(bool(proxy.validation and proxy.validation.failed))


def compare(
    ctx: Context,
    files: list[str] = Argument(metavar="FILE", help="Results, profiles, catalogue names or TOML files."),
    baseline: str | None = Option(None, metavar="FILE", help="The reference FILE. By default the first."),
    max_latency_seconds: float | None = Option(
        None,
        "--max-latency",
        metavar="TIME",
        parser=parsing.seconds,
        help="Choose among cases this fast, such as 10ms.",
    ),
    min_accuracy: float | None = Option(
        None, metavar="TOP1", parser=parsing.share, help="Choose among cases this accurate, such as 76%."
    ),
    prices: StrList = options.pairs_option(
        "--price", "NAME=2500", "A device's or a FILE's price, in dollars.", parsing.dollars
    ),
    fail_slower_percent: float | None = Option(
        None,
        "--fail-slower",
        metavar="PERCENT",
        parser=parsing.percent,
        help="Exit with 1 if a case is this much slower or no longer runs, and 3 if noise hides the answer.",
    ),
    models: StrList = Option(
        None, "--model", metavar="MODEL", help="Predict this on each device. May be repeated."
    ),
    precisions: StrList = list_option("--precision", "The precisions to predict --model in."),
    batches: StrList = options.BATCHES,
    contexts: StrList = options.CONTEXTS,
    inputs: StrList = options.INPUTS,
    dims: StrList = options.DIMS,
    values: StrList = options.VALUES,
    output: str | None = options.OUTPUT_OR_PAGE,
    plots: Path | None = Option(None, metavar="DIR", help="Save the page's plots here, as SVG and PNG."),
    as_json: bool = options.JSON,
) -> int:
    """Show what changed between runs, and which device is best."""
    from tierbench.features.compare.view import comparison_view

    found = tierbench.compare(*files, **api_keywords(ctx))
    paths = [api_keywords(ctx).get("output"), plots]
    printing.print_document(ctx, found, comparison_view, found.warnings, paths)
    if not (gate := found.gate):
        return 0
    if as_json and (gate.cautions or not gate.passed):
        _log.warning("%s", found.conclusion[0])
    return 1 if gate.failures else 3 if gate.undecided else 0


def scorecard(
    ctx: Context,
    files: StrList = Argument(None, metavar="FILE", help="Results, devices, hardware classes or frameworks."),
    criteria: Path | None = Option(None, metavar="TOML", help="Your weights, requirements and prices."),
    template: bool = Option(False, "--template", help="Print a commented criteria file to edit."),
    only: str | None = Option(None, metavar="TABLE", help="Score only hardware, or only frameworks."),
    output: str | None = options.output("FILE", "Save as .html, .md, .csv or .json."),
    as_json: bool = options.JSON,
) -> None:
    """Score hardware and frameworks against your criteria.

    By default it scores all of the built-in hardware classes and frameworks.
    """
    from tierbench.features.scorecard.criteria import TEMPLATE
    from tierbench.features.scorecard.view import scorecard_view

    keywords = api_keywords(ctx)
    if not template:
        found = tierbench.scorecard(*(files or ()), **keywords)
        printing.print_document(ctx, found, scorecard_view, found.warnings)
    elif files or keywords.keys() != {"template"} or as_json:
        raise InputError("--template takes nothing else; save it with > criteria.toml")
    else:
        sys.stdout.write(TEMPLATE.read_text(encoding="utf-8"))


def devices(
    ctx: Context,
    names: StrList = Argument(None, metavar="NAME", help="Catalogue names, TOML files, or all."),
    output: str | None = options.OUTPUT,
    as_json: bool = options.JSON,
) -> None:
    """List the device catalogue, or show some devices' datasheets."""
    from tierbench.features.importing.view import catalogue_view, datasheets_view
    from tierbench.results.datasheets import DeviceList

    found = DeviceList(devices=tierbench.devices(*(names or ()), **api_keywords(ctx)))
    printing.print_document(ctx, found, datasheets_view if names else catalogue_view)


def import_(
    ctx: Context,
    file: str = Argument(metavar="CSV|DIR", help="Your measurements, QuTiBench's, or a timed kit."),
    device: str | None = Option(None, metavar="NAME", help="The device's catalogue name or TOML file."),
    output: str | None = options.OUTPUT,
    as_json: bool = options.JSON,
) -> None:
    """Import measurements made elsewhere, for `predict` to use.

    A CSV file calibrates a device's datasheet. A timed kit gives a profile, by default profile.json.
    """
    from tierbench.features.importing.view import results_view

    if os.path.isdir(file):  # noqa: PTH112 - unlike Path.is_dir, this never raises
        ctx.params["output"] = "profile.json" if output is None else output
    results = printing.call_with_progress(ctx, tierbench.import_, file)
    printing.print_document(ctx, results, results_view, results.warnings)


def report(
    ctx: Context,
    files: list[str] = Argument(metavar="FILE", help="Files that -o saved."),
    output: str | None = options.output(
        "FILE", "By default report.html. A .png or .svg gets the plot of speed by precision."
    ),
    as_json: bool = options.JSON,
) -> None:
    """Draw saved files as one offline HTML page."""
    page = tierbench.report(*files, **api_keywords(ctx))
    if as_json:
        print(json.dumps({"report": str(page)}))
    printing.log_written_files(page)


def export(
    ctx: Context,
    files: list[str] = Argument(metavar="FILE", help="Files of one kind that -o saved."),
    table: str | None = Option(None, metavar="NAME", help="Such as records, samples or roofs."),
    format: str | None = Option(None, metavar="csv|md|json", help="By default the suffix of -o, or csv."),
    output: str | None = options.output("FILE", "By default standard output."),
    as_json: bool = options.JSON,
) -> None:
    """Export a table from saved files, as CSV, Markdown or JSON."""
    path = api_keywords(ctx).get("output")
    if path:
        tierbench.export(*files, table=table, format=format, output=path)
    elif as_json and format and format.lower() != "json":
        raise InputError(f"--format {format} and --json both want standard output; drop one, or give -o")
    if as_json or not path:
        sys.stdout.write(tierbench.export(*files, table=table, format="json" if as_json else format))
    printing.log_written_files(path)
