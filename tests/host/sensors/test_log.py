import time
from datetime import datetime, timedelta, timezone

import pytest

from fake_clock import EPOCH, FakeClock, energy_over
from tierbench.errors import InputError
from tierbench.host.sensors import open_meter
from tierbench.host.sensors.log import read_log


@pytest.fixture(autouse=True)
def two_hours_east(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EET-2")
        time.tzset()
        yield
    time.tzset()


def stamp(second, pattern, hours=2):
    return datetime.fromtimestamp(EPOCH + second, timezone(timedelta(hours=hours))).strftime(pattern)


def unix(second):
    return f"{EPOCH + second:.0f}"


def log_meter(tmp_path, header, row, seconds=range(-5, 30)):
    path = tmp_path / "meter.csv"
    path.write_text("\n".join([header, *map(row, seconds), ""]))
    return open_meter(path, clock=FakeClock())


FORMS = {
    "time,watts": lambda s: f"{unix(s)},12.5",
    "Timestamp (ms);Power (mW)": lambda s: f"{unix(s)}000;12.500,0",
    "epoch_ns\tpower_kW": lambda s: f"{unix(s)}000000000\t0,0125",
    "time;Power [W];Power factor;Apparent power (VA)": lambda s: f"{unix(s)};12,500;0,5;25",
    "ts,current_power_w,voltage (V)": lambda s: f"{unix(s)},12.500,230",
    "Time,Voltage(V),Current(mA)": lambda s: f"{stamp(s, '%Y-%m-%dT%H:%M:%SZ', 0)},5.0,2500",
    "datetime,volts,amps": lambda s: f"{stamp(s, '%Y-%m-%d %H:%M:%S.%f%z', -7)},5,2.5",
    "time (UTC),W": lambda s: f"{stamp(s, '%Y-%m-%d %H:%M:%S', 0)},12.5",
    "Date;Time;Power": lambda s: f"{stamp(s, '%d.%m.%Y;%H:%M:%S')};12,5 W",
    "time,Power (µW)": lambda s: f"{stamp(s, '%m/%d/%y %I:%M:%S %p')},1.25e7",
    "time (s),utc,Energy (Wh)": lambda s: f"{s},{stamp(s, '%d %b %Y %H:%M:%S', 0)},{4 + s * 12.5 / 3600:.9f}",
    "time,watts,note\ns,W,": lambda s: f"{unix(s)},{12.5 if s % 5 else 'NaN'},fine",
    "timestamp, index, power.draw [W]": lambda s: f"{unix(s)}, 0, {'12.50 W' if s % 5 else '[N/A]'}",
    "index,time,watts": lambda s: f"{s},{unix(s)},{12.5 if s % 5 else '#N/A'}",
    "t,joules": lambda s: f"{unix(s)},{100 + s // 2 * 25}",
}


@pytest.mark.parametrize(("header", "row"), FORMS.items(), ids=FORMS)
def test_forms_of_log(tmp_path, header, row):
    meter = log_meter(tmp_path, header, row)
    assert meter.basis == "imported" and meter.window_seconds >= 10
    assert energy_over(meter).watts == pytest.approx(12.5)


@pytest.mark.parametrize("pattern", ["%d/%m/%Y %H:%M:%S", "%m/%d/%Y %H:%M:%S"])
def test_today_settles_the_order_of_day_and_month(tmp_path, pattern):
    (path := tmp_path / "meter.csv").write_text(
        "time,watts\n" + "".join(f"{stamp(86400 + s, pattern)},3\n" for s in range(-5, 30))
    )
    clock = FakeClock()
    clock.sleep(86400)
    assert energy_over(open_meter(path, clock=clock)).watts == 3


@pytest.mark.parametrize(
    ("pattern", "hours"),
    [
        ("%Y-%m-%d %H:%M:%S", 2),
        ("%Y/%m/%d %H:%M:%S.000", 2),
        ("%Y-%m-%d_%H:%M:%S", 2),
        ("%Y%m%d %H:%M:%S", 2),
        ("%Y年%m月%d日 %H:%M:%S", 2),
        ("%Y. %m. %d. %H:%M:%S", 2),
        ("%d.%m.%y %H:%M:%S,0", 2),
        ("%d/%m/%Y, %H:%M:%S", 2),
        ("%m/%d/%Y %I:%M:%S %p", 2),
        ("%d-%b-%y %H:%M:%S", 2),
        ("%B %d, %Y %H:%M:%S", 2),
        ("%a %b %d %H:%M:%S EET %Y", 2),
        ("%a, %d %b %Y %H:%M:%S GMT", 0),
        ("%Y-%m-%dt%H:%M:%Sz", 0),
        ("%Y-%m-%d %H:%M:%S UTC+3", 3),
        ("%Y-%m-%d %H:%M:%S GMT-07:00", -7),
        ("%Y-%m-%dT%H:%M:%S+05:30", 5.5),
    ],
)
@pytest.mark.parametrize("start", [-12 * 3600 - 3, 86400], ids=["over midnight", "a day later"])
def test_spellings_of_a_date(tmp_path, pattern, hours, start):
    seconds = range(start, start + 8)
    rows = "".join(f"{stamp(s, pattern, hours)};3\n" for s in seconds)
    (path := tmp_path / "meter.csv").write_text(f"time;watts\n{rows}", "utf-8")
    assert read_log(path, EPOCH + seconds[-1]).readings == [(EPOCH + s, 3) for s in seconds[:-1]]


def test_a_date_that_starts_with_its_year_has_its_month_next(tmp_path):
    (path := tmp_path / "meter.csv").write_text("time,watts\n" + "2026-03-04T00:00:00Z,3\n" * 3)
    march, april = (datetime(2026, *day, tzinfo=timezone.utc).timestamp() for day in ((3, 4), (4, 3)))
    assert read_log(path, now=april).readings == [(march, 3)]


def test_a_log_that_is_written_late_and_by_halves(tmp_path):
    path = tmp_path / "meter.csv"

    def tick(now):
        rows = "".join(f"{unix(s)},{4 if s <= 10 else 25}\n" for s in range(-5, int(now) - 1))
        path.write_text(f"time,watts\n{rows}"[:-2])

    meter = open_meter(path, clock=FakeClock(tick))
    idle = meter.idle()
    window = energy_over(meter)
    assert window.watts * window.seconds == pytest.approx(250)
    assert meter.read(idle).watts == 4


def test_a_fast_logger_that_stamps_whole_seconds(tmp_path):
    meter = log_meter(tmp_path, "time,watts", lambda n: f"{unix(n // 2)},{4 + n % 2}", range(-10, 60))
    assert energy_over(meter).watts == 4.5


@pytest.mark.parametrize(
    ("header", "row", "seconds", "reason"),
    [
        ("time,watts", lambda s: f"{unix(s)},5", range(-5, 6), "does not cover 2026-03-03 14:00:00 EET"),
        ("time,watts", lambda s: f"{unix(s)},5", range(4, 30), "does not cover"),
        ("time,watts", lambda s: f"{unix(s)},{'' if 2 < s < 8 else 5}", range(-5, 30), "no reading for 6 s"),
        ("time,watts", lambda s: f"{unix(s)},0", range(-5, 30), "read 0 W"),
        ("time,joules", lambda s: f"{unix(s)},{s % 7}", range(-5, 30), "running total"),
    ],
)
def test_a_window_without_good_readings_has_a_reason(tmp_path, header, row, seconds, reason):
    energy = energy_over(log_meter(tmp_path, header, row, seconds))
    assert energy.watts is None and reason in energy.reason


def test_a_log_that_goes_bad_does_not_lose_the_run(tmp_path):
    meter = log_meter(tmp_path, "time,watts", lambda s: f"{unix(s)},5", range(-5, 0))
    (tmp_path / "meter.csv").unlink()
    assert "no such file" in energy_over(meter).reason


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("time,temperature", lambda s: f"{unix(s)},5", "found no header row"),
        ("time,power", lambda s: f"{unix(s)},5", r"line 2: power has no unit"),
        ("time,power", lambda s: f"{unix(s)},5 V", "not a unit of power"),
        ("time,cpu (W),gpu (W)", lambda s: f"{unix(s)},5,6", "both .* give power"),
        ("time,watts", lambda s: f"{s},5", "line 2: .* not a wall-clock time"),
        ("time,watts", lambda s: f"{stamp(s, '%H:%M:%S')},5", "line 2: .* not a date with a time"),
        ("time,watts", lambda s: f"{stamp(s, '%F %H:%M')},5", "line 2: .* to the second"),
        ("time,watts", lambda s: f"{stamp(s, '%F %T IST')},5", "line 2: .*IST.* not a date"),
        ("time,watts", lambda s: f"{unix(s)},{'OL' if s == 0 else 5}", "line 7: .* not a number"),
        ("time;mW", lambda s: f"{unix(s)};1.250", "line 2: .* may be 1.250 or 1250"),
        ("time;watts", lambda s: f"{unix(s)};{'1.5' if s else '1,5'}", "line 7: .* decimal point"),
        ("time,volts,amps", lambda s: f"{unix(s)},230,0.4", "mains voltage"),
        ("time,watts", lambda s: f"{unix(s - 7200)},5", "and it is now .* time zone"),
        ("time,watts", lambda s: f"{unix(s * 60)},5", "60 s apart"),
        ("time,index,W", lambda s: f"{unix(s)},0,45\n{unix(s)},1,300", "line 3: .* one device alone"),
        ("time,kWh", lambda s: f"{unix(s)},1.5", "hardly moved"),
    ],
)
def test_a_bad_log_is_refused_before_measuring(tmp_path, header, row, message):
    with pytest.raises(InputError, match=message):
        log_meter(tmp_path, header, row)
