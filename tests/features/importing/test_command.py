import shutil
from collections import Counter

import pytest

from support import shared_file
from tierbench import devices, import_
from tierbench.errors import InputError
from tierbench.features.importing.view import catalogue_view
from tierbench.models.spec import load_model
from tierbench.models.trained import FOLDER
from tierbench.results import read_results
from tierbench.results.datasheets import DeviceList
from views import plot_texts, sections_of

HEADER = "device,model,precision,batch,latency_ms\n"


def imported(tmp_path, text, **options):
    (tmp_path / "times.csv").write_text(text, encoding="utf-8")
    return import_(tmp_path / "times.csv", **options)


@pytest.fixture(scope="module")
def published():
    return import_(shared_file("qutibench/experimental_data.csv"))


def test_every_published_row_is_kept(published):
    records = published.records
    assert len({record.key for record in records}) == len(records) == 974
    assert {record.basis for record in records} == {"imported"}
    assert sum(record.system_seconds is None for record in records) == 338
    assert sum((record.system_seconds or 0) >= 1 for record in records) >= 14  # with a thousands comma
    flags = Counter(flag for record in records for flag in record.flags)
    assert (flags["above-roof"], flags["duplicate"]) == (9, 4)
    assert sum(sheet.fit.measurements for sheet in published.datasheets) == 974
    assert sum(sheet.fit.configurations for sheet in published.datasheets) == 131


def test_batches_threads_and_streams_are_told_apart(published):
    eights = {r.device: (r.variant, r.batch, r.threads) for r in published.records if r.shape.endswith(" 8")}
    assert eights["tx2-maxn"] == ("batch", 8, 1)
    assert eights["zcu102-dpu"] == ("threads", 1, 8)
    assert eights["zcu104-finn"] == ("stream", 8, 1)


def test_placeholder_counts_are_not_believed(published):
    ops = {record.name: record.ops for record in published.records if record.device == "edgetpu-fast"}
    assert (ops["ResNet-50v15"], ops["EfficientNet-S"]) == (8.2e9, 4.7e9)


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "l4,resnet18,fp16,4,2.5",
        "My runs\n\nPlatform;Network;Data type;Batch size;Latency [µs]\nNVIDIA L4;ResNet-18;Float16;4;2500,0",
        "device,model,precision,batch,Throughput (images/s)\nl4,resnet18,FP16,4,1600",
        "device,model,precision,batch,latency,FPS\nl4,resnet18,fp16,4,2.5 ms,n/a",
        "device,model,precision,batch,throughput\nl4,resnet18,fp16,4,1600 img/s",
        "device,model,precision,batch,latency_ms,TOPS,GOP/s,GMACs / sec\nl4,resnet18,fp16,4,2.5,242,580,290",
    ],
)
def test_a_users_sheet(tmp_path, text):
    results = imported(tmp_path, text, output=tmp_path / "out.json")
    (record,) = results.records
    assert (record.device, record.name, record.precision, record.batch) == ("l4", "resnet18", "fp16", 4)
    assert (record.seconds, record.inputs_per_second) == pytest.approx((2.5e-3, 1600))
    assert record.ops == 8 * load_model("resnet18").macs
    assert read_results(tmp_path / "out.json") == results


def test_models_by_file_or_by_counts_on_a_users_device(tmp_path):
    shutil.copy(FOLDER / "fashion-mlp-64-int8.onnx", tmp_path / "net.onnx")
    (tmp_path / "chip.toml").write_text('[peak]\nint8 = "1 TOP/s"')
    text = "model,precision,GMACs,Params (M),ms,who\nnet.onnx,,,,1,me\nsecret,int8,2,5,1\nvague,int8,1,,9"
    results = imported(tmp_path, text, device=tmp_path / "chip.toml")
    file, secret, _ = results.records
    assert (file.device, file.precision, file.ops) == (
        "chip",
        "int8",
        2 * load_model(tmp_path / "net.onnx").macs,
    )
    assert (secret.ops, secret.weight_bytes, secret.flags) == (4e9, 5e6, ["above-roof"])
    assert results.datasheets[0].fit.measurements == 2
    assert results.warnings[0] == "these columns were not read: who"
    assert results.warnings[1].startswith("line 4: not fitted")


def test_device_picks_one_of_several_and_an_unknown_one_is_kept(tmp_path):
    text = HEADER + "l4,mlp,fp32,1,1\nMy Chip,mlp,fp32,1,1\nmy-chip,mlp,fp32,1,2"
    results = imported(tmp_path, text)
    assert [(r.device, r.flags) for r in results.records][1:] == [("My Chip", ["duplicate"])] * 2
    assert [sheet.name for sheet in results.datasheets] == ["l4"]
    assert any("My Chip is not in the catalogue" in warning for warning in results.warnings)
    assert "leaves out the 2 rows" in imported(tmp_path, text, device="l4").warnings[0]
    with pytest.raises(InputError, match="none of the devices"):
        imported(tmp_path, text, device="h100")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2", "needs the columns model"),
        ("device,model,latency\nl4,mlp,3", "line 2: latency has no known unit"),
        ("device,model,latency_ms,time_s\nl4,mlp,3,3", "both give the latency"),
        ("model,latency_ms\nmlp,3", "line 2: it names no device"),
        (HEADER + "l4,mlp,fp32,1,0", "above 0"),
        (HEADER + "l4,mlp,fp32,0,1", "1 or more"),
        (HEADER + "l4,mlp,fp32,1,", "neither a latency nor"),
        (HEADER + "l4,mlp,fp7,1,1", "choose from fp32"),
        (HEADER + "l4,secret,fp32,1,1", "line 2: .*columns macs and weights"),
        ("device,model,precision,macs,ms\nl4,secret,fp32,4.1,1", "line 2: .*give it in full"),
        ("device,model,macs,ms\nl4,secret,4 G,1", "line 2: .*needs a precision"),
        ("device,model,precision,GOPS,ms\nl4,mlp,fp32,800,1", r"ops \(G\) or GOP/s"),
        ("device,model,throughput\n,,k img/s\nl4,mlp,1.5", "line 3: .*no known unit.* inputs/s"),
    ],
)
def test_a_bad_sheet_says_what_to_do(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        imported(tmp_path, text)


def test_the_sheet_is_never_written_over(tmp_path):
    with pytest.raises(InputError, match="another name"):
        imported(tmp_path, HEADER + "l4,mlp,fp32,1,1", output=tmp_path / "times.csv")


def test_an_imported_file_and_the_catalogue_are_drawn(tmp_path):
    results = imported(tmp_path, HEADER + "l4,mlp,fp32,1,1\nl4,mlp,fp32,8,2")
    _, summary, plot, measurements = (
        each for each in sections_of(results, page=True) if not hasattr(each, "lines")
    )
    assert summary.rows == [["l4", "2", "0", "1", "fp32", "batch", "estimates"]]
    assert measurements.rows[1][:5] == ["mlp", "fp32", "batch 8", "2.00 ms", "4,000"]
    assert "4,000" in plot_texts(plot)
    (catalogue,) = catalogue_view(DeviceList(devices=devices()), page=False)
    assert len(catalogue.rows) == len(devices())
    (table,) = sections_of(*devices("h100"))
    assert ["int8", "1,979 TOP/s", "[1]", "tensor cores"] in table.rows
    assert table.notes[0].startswith("[1] ")


@pytest.mark.parametrize("case", [str, str.upper, str.lower])
def test_qutibenchs_layout_in_any_letter_case(tmp_path, case):
    header = "NN_Topology,HWType,Datatype,batch/thread/stream,lat-comp,GOPS,PruningFactor"
    (record,) = imported(tmp_path, case(header) + "\nMLP,NCS2,FP16,2,3.5,0.004,25.0").records
    assert (record.name, record.ops, record.weight_bytes) == ("MLP 25%", 4e6, 1.86e6)
