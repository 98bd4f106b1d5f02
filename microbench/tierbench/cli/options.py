"""The arguments and options that several commands share.

A command's parameter has the name of the keyword that it sets in the Python API, and `api_keywords` collects
the options that the user gave. A LIST option takes comma-separated values, and may be repeated.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from typer import Argument, Context, Option

from tierbench.cli import parsing

StrList: TypeAlias = list[str] | None  # the type of an option that may be repeated
# These options are parsed as str, because Path drops the trailing slash that marks a folder.
_OUTPUT_PATHS = ("output", "save_quantized", "save_statistics", "report")


def api_keywords(ctx: Context) -> dict[str, Any]:
    """Returns the output path and the options that the user gave, as keywords for the Python API.

    Other options are left out, so that the API's defaults apply.
    """
    from tierbench.features.public import files_in_folders

    given = {}
    for param in ctx.command.params:
        name = str(param.name)
        source = ctx.get_parameter_source(name)
        is_given = param.param_type_name == "option" and source and source.name == "COMMANDLINE"
        if is_given or (name == "output" and ctx.params[name]):
            given[name] = ctx.params[name]
    given.pop("as_json", None)
    paths = {name: Path(given[name]) for name in _OUTPUT_PATHS if name in given}
    function = "import_" if ctx.info_name == "import" else str(ctx.info_name)
    return given | paths | files_in_folders(function, given)


def list_option(
    flag: str, help: str, parse: Callable[[StrList], object] = parsing.words, required: bool = False
) -> Any:
    return Option(... if required else None, flag, metavar="LIST", callback=parse, help=help)


def pairs_option(flag: str, example: str, help: str, parse: Callable[[str], object]) -> Any:
    """Returns an option such as `--dim NAME=128`, whose value is a dict. `parse` reads each value."""

    def pairs(values: StrList) -> dict[str, object]:
        return parsing.named_values(values, example, parse)

    return Option(None, flag, metavar=example, callback=pairs, help=f"{help} May be repeated.")


def seconds_option(flag: str, help: str) -> Any:
    return Option(None, flag, metavar="SECONDS", help=help)


def budget(default: str) -> Any:
    return seconds_option("--budget", f"The time to spend measuring. By default {default}.")


def output(metavar: str, help: str, default: str | None = None) -> Any:
    return Option(default, "-o", "--output", metavar=metavar, help=help)


_MODEL_HELP = "An ONNX or TFLite file, a language model's config.json, or a built-in name such as resnet50."
MODEL = Argument(metavar="MODEL", help=_MODEL_HELP)
OPTIONAL_MODEL = Argument(None, metavar="MODEL", help=_MODEL_HELP)

# Where to run.
BACKENDS = list_option("--backend", "Such as native,numpy or native:avx2.", parsing.backends)
PRECISIONS = list_option("--precision", "Such as fp32,int8,binary. A model is converted for timing only.")
THREADS = list_option("--threads", "Thread counts, or all.", parsing.thread_counts)
CPUS = list_option("--cpus", "Use only these CPUs, such as 0-3,8.", parsing.cpus)
PROVIDER = Option(None, metavar="NAME", help="ONNX Runtime's execution provider, such as tensorrt or coreml.")
_DEVICES_HELP = "Profiles, results files, catalogue names, TOML files, all, or fpga[:DESIGN]."
DEVICES = list_option("--device", _DEVICES_HELP, parsing.devices)
REQUIRED_DEVICES = list_option("--device", _DEVICES_HELP, parsing.devices, required=True)

# How to measure.
BUDGET = budget("30 s, and at least 10 rounds")
METER = Option(None, metavar="CSV", help="The log that an external power meter is writing.")
TIMEOUT = seconds_option("--timeout", "Stop a case that hangs for this long. By default 30.")
SEED = Option(None, metavar="N", help="The seed for the random operands and the order of cases.")
CACHES = list_option("--cache", "warm (weights stay in cache) or cold. By default the model's size decides.")
RESUME = Option(False, "--resume", help="Continue the interrupted run that is saved at -o.")

# A model's inputs.
BATCH = Option(None, metavar="N", help="The batch size.")
BATCHES = list_option("--batch", "Batch sizes.", parsing.integers)
CONTEXTS = list_option("--context", "A language model's prompt lengths, in tokens.", parsing.integers)
INPUTS = pairs_option("--input", "NAME=1x3x224x224", "The shape of an input.", parsing.shape)
DIMS = pairs_option("--dim", "NAME=128", "The size of a named axis.", parsing.size)
VALUES = pairs_option("--value", "NAME=N", "The value fed to an input.", parsing.tensor)

# Labelled data, for accuracy.
DATA = Option(None, metavar="PATH", help="Data to measure accuracy on: IDX, .npz or a folder of images.")
LABELS = Option(None, metavar="PATH", help="The labels for --data, if it has none.")
PREPROCESSING = Option(
    None, "--preprocess", metavar="NAME", help="unit, raw, symmetric or imagenet. By default the model's own."
)
LIMIT = Option(None, metavar="N", help="Measure accuracy on only this many inputs.")

# Options of `kernels`, which `fleet` takes too.
GEMMS = list_option("--gemm", "MxNxK, for (M, K) activations by (K, N) weights.")
SHAPES = Option(None, metavar="CSV", help="A table of GEMM or convolution shapes. May be repeated.")
PROBLEMS = Option(None, "--problem", metavar="JSON", help="A saved record's `problem`. May be repeated.")
ALGORITHMS = list_option("--algorithm", "Run only these algorithms of a backend.")
TUNE = Option(None, "--tune", metavar="TRIALS", help="Search for TVM schedules first, and keep the best.")

# Options of `network`, which `fleet` takes too.
STREAMS = list_option("--streams", "Numbers of concurrent sessions, each on its own CPUs.", parsing.integers)
SUSTAIN = seconds_option("--sustain", "Also run each network nonstop for this long, to see it throttle.")
LOADGEN = list_option("--loadgen", "MLCommons LoadGen's scenarios: SingleStream, Offline.")
QUANTIZE = Option(False, "--quantize", help="Add an int8 copy of the model, calibrated on --data.")

# Output.
OUTPUT = output("FILE", "Save the JSON document.")
OUTPUT_OR_PAGE = output("FILE", "Save as JSON, or as a page if the name ends in .html.")
JSON = Option(False, "--json", help="Print one JSON document instead of tables.")
