"""Invented results, for tests of what reads them."""

from tierbench.measure.records.roofs import scaling_points
from tierbench.results import Host, Network, Record, Results, Roof
from tierbench.results.costs import ClassCost, CostModel, Decision, MemoryLevel, Rules
from tierbench.results.machine import PowerSource
from tierbench.results.schema import (
    FORMAT,
    Evaluation,
    Fallback,
    Latency,
    Moment,
    NetworkStep,
    Power,
    Scenario,
    Sustained,
)


def roof(name, work_per_second, capacity_bytes=None, **changes):
    fields = {
        "kind": "bandwidth" if name in ("L1", "L2", "L3", "DRAM") else "compute",
        "device": "cpu",
        "backend": "native",
        "isa": "avx2",
        "variant": "avx2",
        "threads": 1,
        "status": "ok" if work_per_second else "failed",
        "basis": "measured",
        "work": 1000,
    }
    return Roof(name=name, work_per_second=work_per_second, capacity_bytes=capacity_bytes, **fields | changes)


def record(**changes):
    fields = {
        "key": "0",
        "tier": 1,
        "name": "square",
        "problem": {"kind": "gemm", "m": 100, "n": 100, "k": 100},
        "shape": "100x100x100",
        "device": "cpu",
        "backend": "native",
        "isa": "avx2",
        "variant": "avx2",
        "precision": "fp32",
        "threads": 1,
        "batch": 1,
        "cache": "warm",
        "command": "tierbench kernels --gemm 100x100x100",
        "status": "ok",
        "basis": "measured",
        "ops": 2_000_000,
        "executed_ops": 2_000_000,
        "weight_bytes": 40_000,
        "activation_bytes": 80_000,
        "seconds": 4e-5,
        "interval_seconds": (3.9e-5, 4.1e-5),
        "bound_seconds": 2e-5,
        "limit": "compute",
        "samples": [4e-5],
    }
    return Record(**fields | changes)


def network(first_step="conv1"):
    shared = {"precision": "fp32", "layers": [], "weight_bytes": 1000, "activation_bytes": 1000}
    steps = [
        NetworkStep(
            name=first_step, kind="conv", macs=10**6, bound_seconds=2e-5, kernel_seconds=4e-5, **shared
        ),
        NetworkStep(
            name="pool1", kind="pool", macs=0, bound_seconds=3e-6, not_timed="no pool kernel", **shared
        ),
    ]
    return Network(
        name="net",
        digest="0",
        batch=1,
        device="cpu",
        backend="native",
        threads=1,
        cache="warm",
        basis="measured",
        macs=10**6,
        weights=250,
        footprint_bytes=3000,
        bound_seconds=2.3e-5,
        timed_bound_seconds=2e-5,
        kernel_seconds=4e-5,
        steps=steps,
    )


def results(**changes):
    host = Host(
        cpu="Invented CPU",
        machine="x86_64",
        system="Linux",
        python="3",
        logical_cpus=1,
        cpus=[0],
        cpu_quota=None,
        threads=1,
        memory_bytes=None,
        available_memory_bytes=None,
        caches=[],
    )
    fields = {
        "format": FORMAT,
        "version": "0",
        "started": "2000-01-01T00:00:00+00:00",
        "complete": True,
        "seed": 0,
        "distribution": "dense",
        "budget_seconds": 1,
        "measured_seconds": 1,
        "rounds": 30,
        "host": host,
        "backends": [],
        "roofs": [roof("fp32", 1e11), roof("L2", 8e10, 2**20), roof("DRAM", 2e10)],
        "records": [record()],
    }
    return Results(**fields | changes)


def hybrid_results():
    """A P-core and an E-core, and an int8 unit that a library reaches on the first."""
    fast = {"cpus": [0], "placement": "1 P-core"}
    places = [
        (1, fast),
        (1.5, {"cpus": [0, 1], "placement": "1 P-core, 1 E-core", "threads": 2}),
        (0.5, {"cpus": [1], "placement": "1 E-core"}),
    ]
    roofs = [
        roof(name, share * rate, caveat="May understate." if name == "bf16" else None, **place)
        for share, place in places
        for name, rate in (("int8", 1e11), ("bf16", 2e10), ("DRAM", 2e10))
    ]
    library = {"backend": "lib", "isa": None, **fast}
    return results(
        roofs=[*roofs, roof("int8", 8e11, source="library", unprobed_units=["AMX-INT8"], **library)],
        scaling=scaling_points(roofs, [0, 1]),
        records=[record(precision="int8", flags=["library-roof"], **library), record(**places[2][1])],
    )


def whole(model="resnet50", backend="native", seconds=0.04, watts=None, **changes):
    """A tier-3 record."""
    fields = {
        "key": f"{model} {backend} {changes}",
        "tier": 3,
        "scope": "network",
        "problem": {"kind": "network", "digest": model},
        "command": f"tierbench network {model}",
        "ops": round(seconds * 1e11),
        "bound_seconds": 0.7 * seconds,
        "system_seconds": 1.05 * seconds,
        "latency": Latency(
            runs=500, p50_seconds=1.1 * seconds, p90_seconds=1.2 * seconds, p99_seconds=2 * seconds
        ),
        "inputs_per_second": 0.9 / seconds,
        "peak_memory_bytes": 150_000_000,
    }
    if watts:
        fields["power"] = Power(
            basis="measured",
            idle_watts=8,
            loaded_watts=watts,
            joules_per_input=watts * seconds,
            gops_per_watt=100 / watts,
        )
    return record(name=model, model=model, backend=backend, seconds=seconds, **fields | changes)


def scored(model, seconds, top1, digest="d", **changes):
    data = Evaluation(
        dataset="clothes",
        digest=digest,
        preprocessing="pixel/255",
        inputs=2000,
        top1_interval=(top1 - 0.014, top1 + 0.013),
        top5_interval=(0.992, 0.998),
        agreement=0.9995,
    )
    return whole(model, seconds=seconds, top1=top1, top5=0.996, evaluation=data, **changes)


def parts(network):
    """The tier-2 records of a tier-3 one."""
    times = [("layer", "conv1", 5e-3, 4e-3), ("layer", "pool1", 1e-3, None), ("layer", "fc", 1.9e-3, 2e-3)]
    return [
        record(
            key=name,
            tier=2,
            scope=scope,
            name=name,
            model=network.model,
            network_key=network.key,
            problem={"kind": name.rstrip("1") if scope == "layer" else scope},
            seconds=seconds,
            bound_seconds=seconds / 2,
            kernel_seconds=kernels,
            not_timed=None if kernels else "no pool kernel",
        )
        for scope, name, seconds, kernels in [*times, ("block", "stem", 6e-3, 4e-3)]
    ]


def network_results():
    """Every figure of tiers 2 and 3: a network that throttles, and a family of 16 on two backends."""
    series = [
        Moment(
            at_seconds=at,
            inputs_per_second=max(20, 25.5 - at / 2),
            celsius=min(90, 48 + 4 * at),
            clock_hertz=3e9 - at * 2e7,
        )
        for at in range(1, 31)
    ]
    sustained = Sustained(
        seconds=30,
        burst_inputs_per_second=25,
        steady_inputs_per_second=20,
        governor="powersave",
        start_celsius=48,
        peak_celsius=90,
        series=series,
    )
    scenarios = [
        Scenario(
            name="SingleStream",
            valid=True,
            p50_seconds=0.041,
            p90_seconds=0.044,
            p99_seconds=0.05,
        ),
        Scenario(name="Offline", valid=False, reason="the run was too short", inputs_per_second=24),
    ]
    first = whole(watts=40, sustained=sustained, scenarios=scenarios)
    fallbacks = [Fallback(name=f"resize{number}", reason="CUDA lacks it") for number in range(5)]
    records = [
        first,
        whole(
            backend="onnxruntime",
            seconds=0.055,
            watts=45,
            provider="CUDAExecutionProvider",
            fallbacks=fallbacks,
        ),
    ]
    for size, (cost, top1) in {
        "mlp-64": (4e-6, 0.87),
        "mlp-256": (1e-5, 0.89),
        "cnn-32": (8e-5, 0.915),
        "cnn-64": (3e-4, 0.92),
    }.items():
        for precision, (share, loss) in {
            "fp32": (1, 0),
            "int8": (0.6, 0.001),
            "ternary": (0.4, 0.015),
            "binary": (0.3, 0.04),
        }.items():
            for backend, seconds in (("native", cost * share), ("onnxruntime", 1.2 * cost + 5e-6)):
                name = f"fashion-{size}-{precision}"
                records.append(
                    scored(name, seconds, top1 - loss, backend=backend, precision=precision, watts=30)
                )
    source = PowerSource(name="RAPL", covers="the CPU package")
    return results(records=[record(), *parts(first), *records], power_source=source)


def profile(threads=1, **changes):
    """A library whose products run at 80% of the roof, in tiles of 16 columns, after a call of 2 us."""
    seconds_per = {"overhead: calls": 2e-6, "compute: MACs": 2.5e-11, "padding: columns to 16": 2.5e-11}
    costs = {"product": seconds_per, "GEMV": seconds_per | {"DRAM: all weights": 6e-11}}
    costs["elementwise"] = {"overhead: calls": 1e-7}
    model = CostModel(
        device="cpu",
        backend="onnxruntime",
        precision="fp32",
        threads=threads,
        ops_per_second={"fp32": 1e11},
        levels=[
            MemoryLevel(name="L2", bytes_per_second=8e10, capacity_bytes=2**20),
            MemoryLevel(name="DRAM", bytes_per_second=2e10),
        ],
        rules=Rules(paths={"Relu": Decision(outcome="absorbed")}),
        classes=[
            ClassCost(family=family, precision="fp32", seconds_per=prices, kernels=50, spread=1.2)
            for family, prices in costs.items()
        ],
        run_seconds=3e-6,
        profiler_seconds=0,
        observations=50,
        median_error=0.03,
        spread=1.1,
    )
    return results(**{"cost_models": [model], "records": []} | changes)
