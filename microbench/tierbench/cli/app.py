"""The Typer application: its commands in the order of --help, and how it prints an error."""

import io
import logging
import sys
from collections.abc import Sequence
from typing import Annotated

from typer import Exit, Option, Typer, TyperException

from tierbench.cli import analyzing, measuring
from tierbench.errors import InputError
from tierbench.render.text import one_line

app = Typer(
    help="What a device really does at each precision down to one bit, and why a network is slow on it.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"tierbench {version('tierbench')}")
        raise Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


app.command()(measuring.run)
app.command()(analyzing.backends)
app.command()(analyzing.inspect)
app.command()(measuring.roofs)
app.command()(measuring.kernels)
app.command()(measuring.layers)
app.command()(measuring.network)
app.command()(measuring.calibrate)
app.command()(analyzing.predict)
app.command()(analyzing.diagnose)
app.command()(analyzing.sweep)
app.command()(analyzing.synth)
app.command()(analyzing.compare)
app.command()(analyzing.scorecard)
app.command()(analyzing.devices)
app.command("import")(analyzing.import_)
app.command()(measuring.fleet)
app.command()(analyzing.report)
app.command()(analyzing.export)


def run(arguments: Sequence[str]) -> int:
    """Runs a command line and returns its exit status. Bad input prints one line on standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a layer's name may be outside the encoding
    handler = _StderrHandler()
    logging.getLogger("tierbench").addHandler(handler)
    try:
        return int(app(list(arguments) or ["--help"], prog_name="tierbench", standalone_mode=False) or 0)
    except (InputError, OSError) as error:  # an OSError may be a full disk behind standard output
        _print_notice(str(error))
    except TyperException as error:
        _print_notice(error.format_message())
    finally:
        logging.getLogger("tierbench").removeHandler(handler)
    return 2


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _print_notice(record.getMessage())


def _print_notice(message: str) -> None:
    print(f"tierbench: {one_line(message)}", file=sys.stderr)
