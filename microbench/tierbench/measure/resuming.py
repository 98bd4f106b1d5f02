"""Checks that a saved run may be resumed: its request, its host and its backends must be the same."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

from tierbench.graph import numbers_text
from tierbench.host.topology import cpu_list_text
from tierbench.measure.backends import chosen_host
from tierbench.measure.log import ResumeError
from tierbench.measure.records.gather import version
from tierbench.measure.request import Request
from tierbench.models.spec import ModelSpec
from tierbench.results import Host, Results
from tierbench.results.machine import BackendEntry
from tierbench.results.paths import without_paths
from tierbench.results.schema import short_digest
from tierbench.wording import listing

_MAX_LISTED_CHANGES = 3
_MEMORY_TOLERANCE = 0.02  # the memory that the OS reserves varies from boot to boot


def request_summary(command: str, request: Request, precisions: Sequence[str] = ()) -> dict[str, str]:
    """Returns the settings that a resumed run must repeat.

    --timeout may change, and --cpus is checked with the host.
    """
    models = [*request.models, *request.runs]
    specs, scorings = [each.spec for each in models], [each.scoring for each in models if each.scoring]
    shapes = [ascii((each.name, each.problem)) for each in request.subjects]
    precisions = [*precisions, *request.roof_precisions, *filter(None, (each.retyped for each in specs))]
    listed: dict[str, Iterable[object]] = {
        "the command": [command],
        "MODEL": [each.graph.name for each in models],
        "--backend": map(_without_folders, request.backends),
        "--precision": precisions or [each.problem.precision for each in request.subjects if not models],
        "--threads": request.threads,
        "--batch": [each.batch for each in specs],
        "--input": [f"{name}={'x'.join(map(str, shape))}" for each in specs for name, shape in each.inputs],
        "--dim": [f"{name}={size}" for each in specs for name, size in each.dims],
        "--value": [f"{name}={numbers_text(value)}" for each in specs for name, value in each.values],
        "--cache": request.caches,
        "--algorithm": request.algorithms,
        "--streams": request.streams,
        "--provider": [request.provider],
        "--loadgen": request.scenarios,
        "--sustain": [request.sustain_seconds and f"{request.sustain_seconds:g}"],
        "--tune": [request.tune_trials or None],
        "--meter": [request.meter and "given"],
        "--budget": [f"{request.budget_seconds:g}"],
        "--seed": [request.seed],
        "the fewest rounds": [request.fewest_rounds],
        "--preprocess": [each.preprocessing for each in scorings],
        "the data's digest": [each.dataset.digest for each in scorings],
        "the model's digest": [each.graph.digest[:12] for each in models],
        "the external weights' digest": _external_digests(dict.fromkeys(each.model for each in specs)),
        "the list of shapes": shapes and [f"{len(shapes)} with digest {short_digest(''.join(shapes))}"],
    }
    texts = {name: [str(each) for each in values if each is not None] for name, values in listed.items()}
    return {name: ", ".join(dict.fromkeys(words)) for name, words in texts.items() if words}


def check_request(earlier: Results, summary: Mapping[str, str], request: Request) -> None:
    """Raises ResumeError if the host or the request has changed. It starts no worker."""
    if not earlier.request or earlier.host is None or not (earlier.complete or earlier.checkpoint):
        raise ResumeError("it does not record the command that wrote it")
    host = chosen_host(request.cpus, request.threads)
    then_bytes, now_bytes = earlier.host.memory_bytes or 0, host.memory_bytes or 0
    if abs(now_bytes - then_bytes) <= _MEMORY_TOLERANCE * then_bytes:
        host = host.model_copy(update={"memory_bytes": earlier.host.memory_bytes})
    _check_same(
        {**_host_facts(earlier.host), "tierbench": earlier.version, **earlier.request},
        {**_host_facts(host), "tierbench": version(), **summary},
    )


def check_backends(earlier: Results, backends: Sequence[BackendEntry]) -> None:
    """Raises ResumeError if a backend's device, instruction set or version has changed."""
    _check_same(_backend_facts(earlier.backends), _backend_facts(backends))


def _external_digests(models: Iterable[str]) -> Iterator[str]:
    """Yields a digest of each external weight file, which a graph's own digest does not cover."""
    for model in models:
        for store in ModelSpec(model).format.weight_files().values():
            digest = hashlib.sha256()
            with store.open("rb") as file:
                for piece in iter(partial(file.read, 2**20), b""):
                    digest.update(piece)
            yield digest.hexdigest()[:12]


def _host_facts(host: Host) -> dict[str, str]:
    return {
        "the host's CPU": f"{host.cpu} ({host.machine})",
        "the host's system": host.system,
        "the host's memory": f"{(host.memory_bytes or 0) // 10**6:,} MB",
        "the host's CPU count": str(host.logical_cpus),
        "the list of usable CPUs": cpu_list_text(host.cpus),
        "the number of usable threads": str(host.threads),
        "Python": host.python,
    }


def _backend_facts(backends: Sequence[BackendEntry]) -> dict[str, str]:
    facts = {}
    for each in without_paths(backends):
        where = " ".join(filter(None, ("on", each.device, each.isa)))
        spec = _without_folders(each.spec)
        facts[f"backend {spec}"] = where if each.available else "unavailable"
        facts |= {f"{spec}'s {name}": number for name, number in each.versions.items()}
    return facts


def _without_folders(spec: str) -> str:
    """Removes folders from a backend spec, such as fpga:dir/design.toml, since results files omit them."""
    return re.sub(r":.*/", ":", spec)


def _check_same(then: Mapping[str, str], now: Mapping[str, str]) -> None:
    changes = [
        f"{name} was {then.get(name, 'absent')} and is now {now.get(name, 'absent')}"
        for name in {**then, **now}
        if then.get(name) != now.get(name)
    ]
    if changes:
        raise ResumeError(listing(changes, _MAX_LISTED_CHANGES, "; "))
