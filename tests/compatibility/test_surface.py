"""The public surface is exactly that of surface.txt. docs/compatibility.md says what this promises."""

import dataclasses
import inspect
import pickle
from importlib import import_module, metadata
from pathlib import Path

import pytest
from typer.main import get_command

import tierbench
import tierbench_kernels
from json_schemas import DOCUMENTS, json_schema
from tierbench.cli import main
from tierbench.cli.app import app
from tierbench.features.fleet.jobs import keywords_of
from tierbench.features.public import LISTS
from tierbench.features.settings import Settings
from tierbench.measure.request import Progress
from tierbench.runtimes import Model
from tierbench.runtimes.steps import Attribution

PIN = Path(__file__).with_name("surface.txt")
COMMANDS = get_command(app).commands
NAMES = {
    "tierbench": tierbench.__all__,
    "tierbench.results": ["read_results"],
    "tierbench.runtimes": ["Executed", "Runtime", "Session", "SessionFacts"],
    "tierbench_kernels": tierbench_kernels.__all__,
    "tierbench_kernels.backend": [
        *("Accelerator", "Activity", "Backend", "Call", "Capabilities", "Constants", "Format", "Options"),
        *("PACKED", "Probe", "Request", "Step", "TF32", "Tensor", "UnavailableError"),
    ],
    "tierbench_kernels.backends.host": ["HostBackend", "host_step"],
    "tierbench_kernels.precision": ["Array", "Element", "Precision"],
    "tierbench_kernels.problem": [
        *("ConcatProblem", "ConvProblem", "ConversionProblem", "ElementwiseProblem", "Epilogue"),
        *("Activation", "AttentionProblem", "CopyProblem", "GatherProblem", "PadProblem", "ReduceProblem"),
        *("ResizeProblem", "RotaryProblem", "TransposedConvProblem"),
        *("GemmProblem", "NormProblem", "Operand", "PoolProblem", "Problem", "Shape", "TransposeProblem"),
    ],
    "tierbench_kernels.testing": ["Contract"],
}
HOOKS = ("__call__", "_prepare")
UNPROMISED = ("test_", "pytest_")  # the contract may grow


def needs(names):
    """One entry for them all, so that a new obligation removes the old entry, and is no mere addition."""
    return f"needs({','.join(sorted(names))})"


def parameters(function):
    """`0:name` may be given at that position or by name, `name=1` has a default, and `*` takes any number."""
    given = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(given):
        if each.kind == each.VAR_POSITIONAL:
            yield f"{place}:*"
        elif each.kind == each.VAR_KEYWORD:
            yield from Settings.__annotations__ if each.name == "settings" else ["**"]
        else:
            default = "" if each.default is each.empty else f"={each.default!r}".replace(" ", "")
            yield f"{place}:" * (each.kind != each.KEYWORD_ONLY) + each.name + default
    named = [each for each in given if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    yield needs(each.name for each in named if each.default is each.empty)


def of_class(path, kind):
    """With what it inherits, unless that is pinned for a public base."""
    public = {name for names in NAMES.values() for name in names}
    bases = [each for each in kind.__mro__[1:] if each.__name__ in public or issubclass(kind, Exception)]
    ours = [each for each in kind.__mro__ if each.__module__.startswith("tierbench")]
    own = [each for each in ours if not any(each in base.__mro__ for base in bases)]
    members = {name for each in own for name in (*vars(each), *inspect.get_annotations(each))}
    members = {name for name in members if name in HOOKS or not name.startswith(("_", *UNPROMISED))}
    yield path, [f"is({base.__name__})" for base in bases if base not in (object, BaseException)]
    if inspect.isabstract(kind):
        yield path, [f"subclass-{needs(kind.__abstractmethods__)}"]
    if not issubclass(kind, Exception):
        yield path, parameters(kind)
    if dataclasses.is_dataclass(kind):
        members -= {field.name for field in dataclasses.fields(kind)}
    for name in sorted(members):
        if inspect.isfunction(method := getattr(kind, name, None)):
            yield f"{path}.{name}", parameters(method)
        else:
            yield path, [f".{name}"]


def of_python():
    yield "what progress= is given", [f".{name}" for name in Progress._fields]
    yield (
        "what model.attribute gives",
        [f".{name}" for name in ("steps", "step_seconds") if hasattr(Attribution((), ()), name)],
    )
    yield "what Runtime.open is given", [f".{name}" for name in ("attribute", "onnx") if hasattr(Model, name)]
    for module, names in NAMES.items():
        for name in names:
            value, path = getattr(import_module(module), name), f"{module}.{name}"
            if inspect.isfunction(value):
                yield path, parameters(value)
            elif inspect.isclass(value) and value.__module__.startswith("tierbench"):
                yield from of_class(path, value)
            else:
                yield module, [f"{name}={value!r}" if isinstance(value, str) else name]


def of_commands():
    """`--flag=` takes a value, `--flag=...` repeats, and `ARG...` takes any number."""
    for name, command in {"": get_command(app), **COMMANDS}.items():
        entries, required = [], []
        for each in command.params:
            if each.param_type_name == "argument":
                spellings = ["ARG..." if each.nargs == -1 else "ARG"]
            else:
                spellings = [flag + "=" * (not each.is_flag) + "..." * each.multiple for flag in each.opts]
            entries += spellings
            required += spellings[:1] * each.required
        yield f"$ tierbench {name}".strip(), [*entries, needs(required)]


def of_key(key, schema):
    """Its types, and each word that it may hold."""
    for each in schema.get("anyOf", [schema]):
        if words := each.get("enum", [each["const"]] if "const" in each else []):
            yield from (f"{key}={word}".replace(" ", "_") for word in words)
        elif inner := each.get("items") or each.get("additionalProperties") not in (None, True):
            brackets = "[]" if "items" in each else "{}"
            yield from of_key(key + brackets, inner if "items" in each else each["additionalProperties"])
        elif each.get("type") == "null":
            yield f"{key}?"
        else:
            yield f"{key}:{each.get('type') or each.get('$ref', 'any').rpartition('/')[2]}"


def of_documents():
    seen = []
    for name in DOCUMENTS:
        schema = json_schema(name)
        for model in (schema, *schema.get("$defs", {}).values()):
            if (identity := (model["title"], model["properties"])) not in seen:
                seen.append(identity)
                keys = [entry for key, each in model["properties"].items() for entry in of_key(key, each)]
                yield f"{name}.json {model['title']}", [*keys, needs(model.get("required", []))]


def current():
    found = [*of_commands(), *of_python(), *of_documents()]
    return list(dict.fromkeys((owner, entry) for owner, entries in found for entry in entries))


def pinned():
    found, owner = [], None
    for line in PIN.read_text().splitlines():
        if line.startswith(" "):
            found += [(owner, entry) for entry in line.split()]
        elif line and not line.startswith("#"):
            owner = line
    return found


def listing(entries, without):
    without = set(without)
    return "\n".join(f"{owner}\n    {entry}" for owner, entry in entries if (owner, entry) not in without)


def test_nothing_public_is_removed_or_changed():
    lost = listing(pinned(), without=current())
    assert not lost, f"Users' scripts and files depend on these. Restore them, and leave the pin:\n{lost}"


def test_nothing_becomes_public_by_accident():
    new = listing(current(), without=pinned())
    assert not new, f"If these are to be supported for good, document them and add them to {PIN.name}:\n{new}"


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_is_a_function_whose_keywords_are_its_flags(name):
    function = getattr(tierbench, name + "_" * (name == "import"))
    keywords = {entry.split(":")[-1].split("=")[0] for entry in parameters(function)}
    if name == "fleet":
        keywords = keywords.union(*map(keywords_of, ("kernels", "network")))
    flags = {each.name: each for each in COMMANDS[name].params if each.param_type_name == "option"}
    assert {"as_json", "output"} <= flags.keys()
    assert flags.keys() - {"as_json", "template"} <= keywords
    lists = {keyword for keyword, flag in flags.items() if flag.multiple}
    assert lists - {"cpus", "device", "inputs", "dims", "values", "prices"} <= LISTS
    assert pickle.loads(pickle.dumps(function)) is function


def test_a_flag_sets_the_same_keyword_in_every_command():
    keywords = {}
    for command in COMMANDS.values():
        for each in command.params:
            keywords.setdefault(each.opts[0], set()).add(each.name)
    several = {flag: names for flag, names in keywords.items() if len(names) > 1}
    assert several == {"--batch": {"batch", "batches"}, "--precision": {"precision", "precisions"}}


def test_one_value_stands_for_a_list_of_one():
    alone = tierbench.predict("mlp", device="l4", precisions="int8", batches=8)
    assert alone == tierbench.predict("mlp", device=["l4"], precisions=["int8"], batches=[8])
    assert [(each.precision, each.batch) for each in alone.predictions] == [("int8", 8)]
    assert str(alone) == repr(alone) == "<Predictions predictions: 1>"


def test_the_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"tierbench {metadata.version('tierbench')}\n"
