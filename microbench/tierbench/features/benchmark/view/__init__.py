"""Shows the results of a run: its networks, their layers, its kernels and its roofs."""

from collections.abc import Iterator

from tierbench.features.benchmark.view import decodes, kernels, layers, networks, processor, roofs
from tierbench.features.benchmark.view.records import (
    power_sources,
    power_table,
    records_of_tier,
    unavailable_notes,
)
from tierbench.features.diagnose.measured import diagnose_results
from tierbench.features.diagnose.view import diagnosis_cards
from tierbench.render.facts import backend_labels, run_facts
from tierbench.render.sections import Card, Heading, Sections, Table, Text, Title, grouped
from tierbench.render.text import size
from tierbench.results import Record, Results
from tierbench.wording import plural

_SLOWEST_LAYERS = 5


def run_view(results: Results, page: bool) -> Sections:
    """Shows a run. A page starts with the main results; the terminal ends with them, to keep them in view."""
    if page:
        yield from _page(results)
        return
    network_runs, timed_layers = records_of_tier(results, 3), layers.layer_times(results)
    yield Text(run_facts(results))
    yield processor.processor_summary(results)
    if network_runs or timed_layers:
        yield from roofs.accelerator_tables(results)
    else:
        yield from roofs.roof_tables(results)
        yield from processor.processor_sections(results, page)
        yield from roofs.scaling_sections(results.scaling)
        yield from kernels.kernel_tables(records_of_tier(results, 1))
        yield power_table(results, of_networks=False)
        yield from layers.kernel_sum_tables(results)
        yield from decodes.decode_tables(results.decodes)
    for each in timed_layers:
        yield from (layers.layers_table(each, scope) for scope in each.by_scope)
    if any(record.kernel_seconds for each in timed_layers for record in each.layers):
        yield Text(layers.EXTRA_TIME_NOTE, "note")
    yield networks.speed_table(network_runs)
    yield networks.sustained_table(network_runs)
    yield from networks.loadgen_tables(network_runs)
    yield power_table(results, of_networks=True)
    yield from networks.accuracy_tables(network_runs)
    yield from (
        networks.front_table(each) for each in networks.trade_offs(network_runs) if each.accuracy_varies
    )
    yield _failures_table(results.records)
    yield Text(networks.gpu_latency_sentences(networks.main_networks(network_runs)))
    yield Text(unavailable_notes(results))
    yield Text(results.warnings, "warning")


def summary_view(results: Results, page: bool) -> Sections:
    """Shows the summary that `run` prints. Details that would scroll off the screen are left to the page."""
    network_runs = records_of_tier(results, 3)
    yield Text(run_facts(results))
    yield from roofs.roof_tables(results)
    yield from kernels.precision_tables(records_of_tier(results, 1))
    yield from layers.kernel_sum_tables(results, _SLOWEST_LAYERS)
    # The tables of precisions already say which kernels are unsupported.
    yield _failures_table([r for r in results.records if r.tier == 3 or r.status != "unsupported"])
    for first in layers.layer_times(results)[:1]:
        yield layers.layers_table(first, next(iter(first.by_scope)), _SLOWEST_LAYERS)
    for each in networks.trade_offs(network_runs):
        if each.accuracy_varies and each.cost is networks.LATENCY:
            yield networks.front_table(each)
    yield networks.latency_table(networks.main_networks(network_runs))
    yield Text(networks.gpu_latency_sentences(networks.main_networks(network_runs)))
    yield Text(unavailable_notes(results))
    yield Text(results.warnings, "warning")


def _page(results: Results) -> Sections:
    title, *facts, schedule = run_facts(results)
    yield Title(title, [*facts, f"{results.started}: {schedule}"])
    if failures := sum(record.status == "failed" for record in results.records):
        yield Text(f"{plural(failures, 'case')} failed. The reasons are under Conditions.", "failure")
    yield Text(results.warnings, "warning")
    network_runs, kernel_runs = records_of_tier(results, 3), records_of_tier(results, 1)
    main = networks.main_networks(network_runs)
    main_models = {record.model for record in main}
    shipped = [record for record in network_runs if record.model not in main_models]

    yield Heading("The processor")
    yield processor.processor_summary(results)
    yield from processor.processor_sections(results, page=True)
    yield Heading("Language models")
    yield from decodes.decode_tables(results.decodes)
    yield Heading("Whole networks", "The compute latency of one batch, without copying inputs and outputs.")
    yield Text(networks.gpu_latency_sentences(main))
    yield from networks.headline_tables(main)
    yield networks.speed_table(main)
    yield power_table(results, of_networks=True)
    yield networks.sustained_table(network_runs)
    yield networks.sustained_plots(network_runs)
    yield from networks.loadgen_tables(network_runs)
    yield Heading("Speed by precision", "A MAC counts as two operations, however few its bits.")
    yield from kernels.precision_plots(results)
    yield Heading("Accuracy")
    yield from map(networks.front_card, networks.trade_offs(network_runs))
    yield networks.latency_table(shipped)
    yield from networks.accuracy_tables(network_runs)
    yield networks.speed_table(shipped, "Latency and throughput of the shipped networks")
    yield Heading("Where the time goes", "The bound is the least time that the roofs allow.")
    yield from diagnosis_cards(list(diagnose_results(results).values()))
    yield Heading("Layer by layer", layers.EXTRA_TIME_NOTE)
    yield from layers.layer_cards(results)
    yield Heading("Networks as sums of kernels")
    yield from layers.kernel_sum_cards(results)
    yield Heading("What the device can do")
    yield from kernels.precision_tables(kernel_runs)
    yield from roofs.roof_tables(results)
    yield from roofs.scaling_sections(results.scaling)
    yield Heading("Rooflines", roofs.ROOFLINE_CAPTION)
    yield from roofs.rooflines(results.roofs, kernel_runs)
    yield Heading("Backends against the roof", kernels.SHARE_PLOT_CAPTION)
    yield from kernels.share_plots(kernel_runs)
    yield Heading("Every kernel", "Click a case for the command that reproduces it.")
    yield from kernels.kernel_tables(kernel_runs, folded=None if network_runs or results.networks else False)
    yield power_table(results, of_networks=False)
    yield Heading("Conditions")
    yield _failures_table(results.records)
    yield Card("", [Text(_condition_lines(results)), Text(unavailable_notes(results))])


def _condition_lines(results: Results) -> Iterator[str]:
    if host := results.host:
        yield f"{host.system}, {host.machine}, {size(host.memory_bytes)} of memory, Python {host.python}"
    for backend in results.backends:
        facts = [f"{backend.device} {backend.isa or ''}".strip(), *map(" ".join, backend.versions.items())]
        yield f"{backend.spec}: {'; '.join(facts) if backend.available else f'unavailable: {backend.reason}'}"
    for owner, source in power_sources(results).items():
        if source.name:
            yield f"Power{owner}: {source.name}, which covers {source.covers}"
    yield f"Operands: {results.distribution}; seed {results.seed}"
    yield f"tierbench {results.version}, results format {results.format}"


def _failures_table(records: list[Record]) -> Table[list[Record]]:
    """Lists the cases whose status is not ok, grouped by reason."""
    backend = backend_labels(records, with_algorithm=True)
    failures = grouped((r for r in records if r.status != "ok"), lambda r: (r.status, backend(r), r.reason))

    def cases(group: list[Record]) -> str:
        return plural(len(group), "case") if group[1:] else f"{group[0].name} {group[0].precision}"

    table = Table("Cases without a ranked time", failures.values(), folded=False)
    table.add("status", lambda group: group[0].status, "word")
    table.add("backend", lambda group: backend(group[0]), "prose")
    table.add("case", cases, "prose")
    table.add("reason", lambda group: group[0].reason, "prose")
    return table
