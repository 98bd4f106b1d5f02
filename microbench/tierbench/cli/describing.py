"""The commands that only list, count or redraw."""

import json
import sys
from pathlib import Path
from typing import Any

import tierbench
from tierbench.cli import flags, options, printing
from tierbench.cli.flags import arguments, command, single
from tierbench.errors import InputError


@command(options.SAVE)
def backends(as_json: bool, output: Path | None = None) -> None:
    """List what runs here, and why the rest doesn't."""
    from tierbench.render.terminal import print_listing

    printing.show(tierbench.backends(output=output), as_json, print_listing, paths=[output])


@command(
    options.models(many=False),
    single("precision", "--precision", str, "NAME", "Count bytes as in this precision."),
    *(options.BATCH, *options.AXES, options.SAVE),
)
def inspect(as_json: bool, model: str, **keywords: Any) -> None:
    """Count a network's operations and bytes, layer by layer."""
    from tierbench.render.terminal import print_listing

    printing.show(
        tierbench.inspect(model, **keywords), as_json, print_listing, paths=[keywords.get("output")]
    )


@command(arguments("NAME", "Catalogue names, TOML files, or all.", needed=False), options.SAVE)
def devices(as_json: bool, *names: str, output: Path | None = None) -> None:
    """List the catalogue, or named devices with their sources."""
    from tierbench.render.terminal import print_datasheets
    from tierbench.results.listings import DeviceList

    found = DeviceList(devices=tierbench.devices(*names, output=output))
    printing.show(found, as_json, lambda _: print_datasheets(found.devices, bool(names)), paths=[output])


@command(
    arguments("FILE", "Files that -o saved."),
    flags.output("FILE", "By default report.html. A .png or .svg gets the plot of speed by precision."),
)
def report(as_json: bool, *files: str, **keywords: Any) -> None:
    """Draw saved files as one offline HTML page."""
    page = tierbench.report(*files, **keywords)
    if as_json:
        print(json.dumps({"report": str(page)}))
    printing.wrote(page)


@command(
    arguments("FILE", "Files of one kind that -o saved."),
    single("table", "--table", str, "NAME", "Such as records, samples or roofs. By default the main one."),
    single("format", "--format", str, "csv|md|json", "By default that of -o, or csv."),
    flags.output("FILE", "By default standard output."),
)
def export(
    as_json: bool,
    *files: str,
    table: str | None = None,
    format: str | None = None,
    output: Path | None = None,
) -> None:
    """Write saved files as tidy CSV, Markdown or JSON."""
    if output:
        tierbench.export(*files, table=table, format=format, output=output)
    elif as_json and format and format.lower() != "json":
        raise InputError(f"--format {format} and --json both want standard output; drop one, or give -o")
    if as_json or not output:
        sys.stdout.write(tierbench.export(*files, table=table, format="json" if as_json else format))
    printing.wrote(output)
