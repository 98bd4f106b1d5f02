import threading
from pathlib import Path

import pytest

from fake_clock import FakeClock, energy_over
from fake_machines import CPUS, hwmon, rapl, tree
from tierbench.host.sensors import open_meter
from tierbench.host.sensors.meter import Counter, Sensor, SensorMeter
from tierbench.host.sensors.sysfs import Conditions, read_conditions


def rapl_meter(root, files, watts, range_uj=2**40):
    """Every zone draws `watts`."""

    def tick(seconds):
        tree(root, {name: round(watts * seconds * 1e6) % range_uj for name in files if "/energy_uj" in name})

    tree(root, files)
    return open_meter(root=root, clock=FakeClock(tick))


def hwmon_meter(root, *chips):
    return open_meter(root=tree(root, hwmon(*chips)), clock=FakeClock())


def ina3221(**rails):
    """Each rail in millivolts and milliamperes, with the sum that the driver adds."""
    chip = {"name": "ina3221", "in7_label": "sum of shunt voltages", "in7_input": 900, "curr4_input": 9000}
    for number, (label, (volts, amperes)) in enumerate(rails.items(), 1):
        chip |= {f"in{number}_label": label, f"in{number}_input": volts, f"curr{number}_input": amperes}
    return chip


def ina226(name, millivolts, watts):
    return {"name": name, "in0_input": 3, "in1_input": millivolts, "power1_input": round(watts * 1e6)}


@pytest.mark.parametrize(
    ("packages", "dram", "zones", "covers"),
    [
        (1, False, 1, "the CPU package"),
        (1, True, 2, "the CPU package and DRAM"),
        (2, True, 4, "2 CPU packages and DRAM"),
    ],
)
def test_rapl_adds_packages_and_dram_and_nothing_twice(tmp_path, packages, dram, zones, covers):
    meter = rapl_meter(tmp_path, rapl(packages, dram), watts=10)
    energy = energy_over(meter, 2)
    assert (meter.name, meter.covers, meter.basis, meter.reason) == ("RAPL", covers, "measured", None)
    assert (energy.seconds, energy.watts) == pytest.approx((2, 10 * zones))
    assert meter.read(meter.idle()).watts == pytest.approx(10 * zones)


def test_a_counter_wraps(tmp_path):
    counter = "sys/class/powercap/intel-rapl:0/energy_uj"
    tree(tmp_path, rapl(dram=False, range_uj=1000) | {counter: 900})
    meter = open_meter(root=tmp_path, clock=FakeClock())
    with meter.window() as window:
        meter.clock.sleep(0.05)
        tree(tmp_path, {counter: 100})
    assert meter.read(window).watts * window.seconds == pytest.approx(200e-6)


def test_a_counter_wraps_many_times_in_a_long_window(tmp_path):
    meter = rapl_meter(tmp_path, rapl(dram=False, range_uj=70_000_000), watts=100, range_uj=70_000_000)
    assert energy_over(meter, 5).watts == pytest.approx(100)


def test_permission_denied_is_a_reason_that_names_the_fix(tmp_path, monkeypatch):
    read_text = Path.read_text

    def guarded(path, **options):  # the superuser can read a file whatever its mode
        if path.name == "energy_uj":
            raise PermissionError(13, "Permission denied", str(path))
        return read_text(path, **options)

    monkeypatch.setattr(Path, "read_text", guarded)
    energy = energy_over(open_meter(root=tree(tmp_path, rapl()), clock=FakeClock()))
    assert (energy.watts, energy.seconds) == (None, 1)
    assert f"sudo chown $(id -u) {tmp_path}/sys/class/powercap/*/energy_uj" in energy.reason
    assert "chmod" not in energy.reason  # which would open the counters to other users
    assert hwmon_meter(tmp_path, ina226("ina226", 12000, 9)).name == "hwmon ina226"


def test_no_sensor_is_a_reason_and_costs_no_time(tmp_path):
    meter = open_meter(root=tmp_path, clock=FakeClock())
    assert "--meter" in meter.read(meter.idle()).reason
    assert meter.clock.monotonic() == 0


def test_a_sensor_slower_than_the_kernel_gets_a_longer_window_and_never_gives_zero():
    clock = FakeClock()
    counter = Counter(lambda: 7 * 0.1 * ((clock.monotonic() + 0.03) // 0.1))
    meter = SensorMeter(Sensor("slow", "all", 0.1, (counter,)), clock)
    brief = energy_over(meter, 1e-3)
    assert brief.watts is None and "too few fresh readings" in brief.reason
    assert meter.window_seconds >= 1
    assert energy_over(meter).watts == pytest.approx(7)


def test_a_sensor_that_proves_slower_than_it_said_lengthens_the_window():
    clock = FakeClock()
    meter = SensorMeter(
        Sensor("slow", "all", 1e-3, (Counter(lambda: 7 * 0.8 * (clock.monotonic() // 0.8)),)), clock
    )
    assert meter.read(meter.idle()).watts is None
    assert meter.window_seconds >= 8
    assert energy_over(meter).watts == pytest.approx(7, rel=0.02)


@pytest.mark.parametrize(
    ("channels", "reason"),
    [
        ({"counters": (Counter(lambda: 5.0),)}, "too few fresh readings"),  # as in many virtual machines
        ({"counters": (Counter(iter(range(99, 0, -1)).__next__),)}, "was reset"),
        ({"gauges": (lambda: 0.0,)}, "read 0 W"),
    ],
)
def test_readings_that_cannot_be_right(channels, reason):
    energy = energy_over(SensorMeter(Sensor("odd", "all", 0.1, **channels), FakeClock()))
    assert energy.watts is None and reason in energy.reason


def test_a_sensor_that_goes_away_does_not_stop_the_work(tmp_path):
    meter = hwmon_meter(tmp_path, ina226("ina226", 12000, 9))
    with meter.window() as window:
        (tmp_path / "sys/class/hwmon/hwmon0/power1_input").write_text("")
        meter.clock.sleep(1)
    assert "power1_input: it holds no number" in meter.read(window).reason


def test_a_gauge_is_not_believed_until_it_has_refreshed():
    clock = FakeClock()
    meter = SensorMeter(
        Sensor("late", "all", 0.5, gauges=(lambda: 2 if clock.monotonic() < 0.5 else 10,)), clock
    )
    assert (meter.window_seconds, energy_over(meter).watts) == (5, 10)


def test_a_real_thread_polls_while_the_caller_waits():
    polled = threading.Semaphore(0)
    meter = SensorMeter(Sensor("device", "a GPU", 0, gauges=(lambda: polled.release() or 30.0,)))
    before = threading.active_count()
    with meter.window() as window:
        assert all(polled.acquire(timeout=30) for _ in range(2))
    assert meter.read(window).watts == pytest.approx(30)
    assert threading.active_count() == before


BOARDS = {
    "Orin Nano": (
        [ina3221(VDD_IN=(5000, 2000), VDD_CPU_GPU_CV=(5000, 800), VDD_SOC=(5000, 300))],
        10,
        "VDD_IN",
    ),
    "AGX Orin": (
        [
            ina3221(VDD_GPU_SOC=(20000, 200), VDD_CPU_CV=(20000, 100), VIN_SYS_5V0=(5000, 1000)),
            ina3221(NC=(5000, 8), VDDQ_VDD2_1V8AO=(5000, 400)),
        ],
        11,
        "VDD_GPU_SOC, VDD_CPU_CV, VIN_SYS_5V0",
    ),
    "a rail switched off": ([ina3221(CPU=(5000, 200), GPU=(5000, 200)) | {"in2_enable": 0}], 1, "CPU"),
    "ZCU104": (
        [{"name": "irps5401", "power1_input": 3500000}, ina226("ina226", 12113, 14)],
        14,
        "12 V supply",
    ),
    "a supply and its rails": ([ina226("ina226", 850, 3), ina226("ina260_u14", 5000, 8)], 8, "5 V supply"),
    "ZCU102": ([ina226("ina226_u76", 850, 1.5), ina226("ina226_u79", 850, 2)], 3.5, "2 of the board's rails"),
    "a server": ([{"device/name": "power_meter", "device/power1_average": 210000000}], 210, "whole machine"),
    "Grace": (
        [
            {
                "name": "power_meter",
                "power1_oem_info": f"{part} Power Socket 0",
                "power1_average": watts * 10**6,
            }
            for part, watts in (("Module", 400), ("Grace", 90), ("CPU", 70))
        ],
        90,
        "Grace",
    ),
}


@pytest.mark.parametrize(("chips", "watts", "covers"), BOARDS.values(), ids=BOARDS)
def test_boards(tmp_path, chips, watts, covers):
    meter = hwmon_meter(tmp_path, *chips)
    assert energy_over(meter).watts == pytest.approx(watts)
    assert covers in meter.covers


def test_hwmon_counters_leave_out_the_cores_within_a_socket(tmp_path):
    def tick(seconds):
        labels = {"energy1_label": "Ecore000", "energy2_label": "Esocket0", "energy3_label": "Esocket1"}
        counts = {f"energy{number}_input": round(seconds * 40e6) for number in (1, 2, 3)}
        tree(tmp_path, hwmon({"name": "amd_energy"} | labels | counts))

    assert energy_over(open_meter(root=tmp_path, clock=FakeClock(tick))).watts == pytest.approx(80)


def test_hwmon_says_how_slow_it_is(tmp_path):
    assert hwmon_meter(tmp_path, ina226("ina226", 12000, 9) | {"update_interval": 1100}).window_seconds == 11


def test_a_graphics_card_or_a_battery_is_not_the_cpu(tmp_path):
    meter = hwmon_meter(
        tmp_path,
        {"name": "amdgpu", "power1_average": 30000000},
        {"name": "i915", "energy1_input": 30000000},
        {"name": "BAT0", "power1_input": 9000000},
        {"name": "power_meter", "power1_average": 9000000, "power1_is_battery": 1},
    )
    assert meter.name is None and "BAT0, amdgpu, i915" in meter.reason


def test_conditions_of_a_laptop(tmp_path):
    files = hwmon(
        {"name": "nvme", "temp1_input": 80000},
        {"name": "coretemp", "temp1_input": 61000, "temp2_input": 64500},
    )
    for cpu, (governor, kilohertz) in enumerate(
        [("powersave", 3e6), ("powersave", 4e6), ("performance", 1e6)]
    ):
        policy = f"{CPUS}/cpu{cpu}/cpufreq"
        files[f"{policy}/scaling_governor"], files[f"{policy}/scaling_cur_freq"] = governor, int(kilohertz)
        files[f"{policy}/energy_performance_preference"] = "balance_power"
    tree(tmp_path, files | {"sys/firmware/acpi/platform_profile": "quiet"})
    mode = "profile quiet, preference balance_power"
    assert read_conditions([0, 1], tmp_path) == Conditions("powersave", mode, 3.5e9, 64.5)
    assert read_conditions([1, 2], tmp_path).governor == "performance and powersave"


def test_conditions_of_a_jetson_and_of_nothing(tmp_path):
    assert read_conditions([0], tmp_path) == Conditions()
    files = {"var/lib/nvpmodel/status": "pmode:0000 fmode:quiet"}
    for number, (kind, reading) in enumerate(
        [("cpu-thermal", 48250), ("soc0-thermal", -256000), ("PMIC-Die", 100000)]
    ):
        files |= {
            f"sys/class/thermal/thermal_zone{number}/{n}": v for n, v in (("type", kind), ("temp", reading))
        }
    assert read_conditions([0], tree(tmp_path, files)) == Conditions(None, "nvpmodel 0", None, 48.25)
    tree(tmp_path, {"etc/nvpmodel.conf": "< POWER_MODEL ID=1 NAME=15W >\n< POWER_MODEL ID=0 NAME=MAXN >"})
    assert read_conditions([0], tmp_path).power_mode == "nvpmodel MAXN"
