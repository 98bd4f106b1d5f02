"""The schemas of the JSON documents, how they are saved and read, and the device catalogue."""

from tierbench.results.costs import CostModel
from tierbench.results.files import Output, read_results, to_json
from tierbench.results.machine import AcceleratorEntry, BackendEntry, BackendList, CacheSize, Cpu, DeviceState, Host, MatrixUnit, PowerSource
from tierbench.results.schema import FORMAT, Basis, Cache, Evaluation, Fallback, InspectedLayer, Inspection, Latency, Moment, Network, NetworkStep, Power, Record, Results, Roof, ScalingPoint, Scenario, Scope, Status, StepKernel, Sustained, UncountedNode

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
