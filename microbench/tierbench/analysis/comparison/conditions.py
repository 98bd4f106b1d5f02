"""What can differ between two runs, apart from their cases."""

from collections.abc import Mapping, Sequence

from tierbench.results import Results
from tierbench.results.comparisons import Condition

_NOISY_SHARE = 0.05


def conditions_of(results: Results) -> dict[str, str]:
    if (host := results.host) is None:
        return {}
    found = {"CPU": host.cpu, "threads": str(host.threads)}
    if host.memory_bytes:
        found["memory"] = f"{host.memory_bytes / 2**30:.0f} GiB"
    found["accelerators"] = ", ".join(each.name for each in results.accelerators) or "none"
    found |= {"system": host.system, "Python": host.python, "tierbench": results.version}
    for backend in results.backends:
        found |= {f"{backend.spec} instruction set": backend.isa} if backend.isa else {}
        found |= {f"{name} version": version for name, version in backend.versions.items()}
    found |= {"input distribution": results.distribution, "seed": str(results.seed)}
    if (share := results.foreign_share) is not None:
        noisy = share >= _NOISY_SHARE
        found["other programs' CPU time"] = f"{share:.0%}" if noisy else f"under {_NOISY_SHARE:.0%}"
    states = [each.state.throttled for each in results.accelerators if each.state]
    if known := [causes for causes in states if causes is not None]:
        found["throttling"] = ", ".join(sorted({cause for causes in known for cause in causes})) or "none"
    found["run"] = "cut short" if not results.complete else "resumed" if results.resumed else "complete"
    return found


def differing(stated: Sequence[Mapping[str, str]]) -> list[Condition]:
    """Those that two sources state differently. One that says nothing differs from nobody."""
    names = dict.fromkeys(name for each in stated for name in each)
    every = (Condition(name=name, values=[each.get(name) for each in stated]) for name in names)
    return [each for each in every if len(set(each.values) - {None}) > 1]
