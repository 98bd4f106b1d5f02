from fake_results import record, results
from tierbench.render.facts import backend_labels, run_facts
from tierbench.results.machine import UNKNOWN_DEVICE, CacheSize


def test_a_backend_that_did_not_open_is_named_as_it_was_asked_for():
    records = [record(isa="avx2"), record(isa="amx", device=UNKNOWN_DEVICE)]
    assert list(map(backend_labels(records), records)) == ["native:avx2", "native:amx"]


def test_the_header_says_that_its_cache_sizes_are_totals():
    caches = [CacheSize(name="L1", capacity_bytes=96 << 10), CacheSize(name="L2", capacity_bytes=2 << 20)]
    host = results().host.model_copy(update={"caches": caches})
    assert "; in total L1 96" in run_facts(results(host=host))[0]
