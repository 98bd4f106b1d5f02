"""The results file: what it holds, and how it is written and read."""

from tierbench.results.costs import CostModel
from tierbench.results.figures import (
    DeviceState,
    Evaluation,
    Fallback,
    Latency,
    Moment,
    Power,
    PowerSource,
    Scenario,
    Sustained,
)
from tierbench.results.files import read_results, to_json
from tierbench.results.listings import BackendList, InspectedLayer, Inspection
from tierbench.results.machine import AcceleratorEntry, BackendEntry, CacheSize, Cpu, Host, MatrixUnit
from tierbench.results.output import Output
from tierbench.results.schema import (
    FORMAT,
    Basis,
    Cache,
    Network,
    NetworkStep,
    Record,
    Results,
    Roof,
    ScalingPoint,
    Scope,
    Status,
    StepKernel,
    UncountedNode,
)

__all__ = [
    "FORMAT",
    "AcceleratorEntry",
    "BackendEntry",
    "BackendList",
    "Basis",
    "Cache",
    "CacheSize",
    "CostModel",
    "Cpu",
    "DeviceState",
    "Evaluation",
    "Fallback",
    "Host",
    "InspectedLayer",
    "Inspection",
    "Latency",
    "MatrixUnit",
    "Moment",
    "Network",
    "NetworkStep",
    "Output",
    "Power",
    "PowerSource",
    "Record",
    "Results",
    "Roof",
    "ScalingPoint",
    "Scenario",
    "Scope",
    "Status",
    "StepKernel",
    "Sustained",
    "UncountedNode",
    "read_results",
    "to_json",
]
