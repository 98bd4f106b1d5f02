"""The schemas of the JSON documents, how they are saved and read, and the device catalogue."""

from tierbench.results.files import Output, read_results, to_json
from tierbench.results.machine import Host
from tierbench.results.schema import Basis, Cache, Network, Record, Results, Roof

__all__ = [
    "Basis",
    "Cache",
    "Host",
    "Network",
    "Output",
    "Record",
    "Results",
    "Roof",
    "read_results",
    "to_json",
]
