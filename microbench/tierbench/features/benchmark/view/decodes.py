"""Shows the decode rate that a language model's kernels allow."""

from collections.abc import Iterator, Sequence

from tierbench.render.facts import backend_labels, bases, placement_text
from tierbench.render.sections import Table, grouped
from tierbench.render.text import duration, figure, percent, size
from tierbench.results.schema import Decode

_CAVEAT = (
    "This adds up every block's products with weights and the output head's, each timed alone with cold "
    "weights. It leaves out attention and the KV cache, norms, activation functions and sampling, which cost "
    "more as the context grows. A runtime may save some time by merging or overlapping products."
)


def decode_tables(decodes: Sequence[Decode]) -> Iterator[Table[Decode]]:
    """Yields a table for each model on each set of CPUs or accelerator."""
    backend = backend_labels(decodes)
    for title, rows in grouped(decodes, lambda each: f"{each.model} on {placement_text(each)}").items():
        notes = dict.fromkeys(f"{each.precision}: {note}." for each in rows for note in each.notes)
        table = Table(f"Decode of {title}, weight products only ({bases(rows)})", rows, [_CAVEAT, *notes])
        table.add("precision", lambda each: each.precision, "word")
        table.add("backend", backend, "word")
        if any(each.batch > 1 for each in rows):
            table.add("batch", lambda each: str(each.batch))
        table.add("weights read", lambda each: size(each.weight_bytes))
        table.add("time per step", lambda each: duration(each.kernel_seconds))
        table.add("tokens/s", lambda each: figure(each.tokens_per_second), keep=True)
        table.add("tokens/s at the roof", lambda each: figure(each.bound_tokens_per_second))
        shares = [each.bound_seconds and each.bound_seconds / each.kernel_seconds for each in rows]
        table.add("share of roof", map(percent, shares))
        yield table
