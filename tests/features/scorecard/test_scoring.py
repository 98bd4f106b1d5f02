from tierbench.features.scorecard.document import Candidate
from tierbench.features.scorecard.scoring import DeviceFigures, Series


def test_a_source_is_listed_once_even_if_its_name_is_part_of_another():
    device = DeviceFigures(Candidate(name="cpu", title="cpu", aliases=[], kind=None))
    series = Series("throughput", "measured", "kernel", "OP/s")
    for source in ("data.json", "a.json", "data.json"):
        device.add(series, "gemm", 1.0, source)
    assert device.sources[series] == "data.json; a.json"
