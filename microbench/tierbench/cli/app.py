"""The commands in the order of --help, and the flags that come before one."""

from typing import Annotated

from typer import Exit, Option, Typer

from tierbench.cli import choosing, composing, describing, fleet, measuring

app = Typer(
    help="What a device really does at each precision down to one bit, and why a network is slow on it.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"tierbench {version('tierbench')}")
        raise Exit


@app.callback()
def _before_a_command(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


for _command in (
    *(measuring.run, describing.backends, describing.inspect),
    *(measuring.roofs, measuring.kernels, measuring.layers, measuring.network, measuring.calibrate),
    *(composing.predict, composing.diagnose, composing.sweep, composing.synth),
    *(choosing.compare, choosing.scorecard, describing.devices, choosing.import_, fleet.fleet),
    *(describing.report, describing.export),
):
    app.command(_command.__name__.removesuffix("_"))(_command)
