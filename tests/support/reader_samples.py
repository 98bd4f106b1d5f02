"""For each reader, a small clean file and a function that gives what was read from it, to compare."""

import gzip
import io
import json
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import PIL.Image

import fake_results
from decoder_configs import LLAMA
from tierbench.errors import InputError
from tierbench.features.calibrate.kit_import import read_about, read_manifest, read_output, read_timings
from tierbench.features.fleet.cluster import scheduler_address
from tierbench.features.measurements import read_measurements
from tierbench.features.proxy.workload import model_statistics, read_statistics, to_text
from tierbench.features.scorecard.criteria import read_criteria
from tierbench.host.sensors.log import read_log
from tierbench.models.datasets import load_dataset
from tierbench.models.datasets.labels import read_labels
from tierbench.models.decoders import read_architecture
from tierbench.models.feeds import Feed
from tierbench.models.shapes import read_shapes
from tierbench.models.spec import load_model
from tierbench.results import read_results, to_json
from tierbench.results.catalogue import read_datasheet
from tierbench_kernels.backends.fpga.selector import parse_selector

NOW = 1772373909  # 2026-03-01 14:05:09 UTC
PIXELS = np.arange(48, dtype=np.uint8).reshape(3, 4, 4)


@dataclass(frozen=True)
class Sample:
    file: str
    read: Callable
    content: str | Callable  # a function, where making it takes time or gives bytes

    @property
    def clean(self):
        return self.content() if callable(self.content) else self.content

    def path(self, folder):
        (folder / self.file).parent.mkdir(exist_ok=True)
        return folder / self.file

    def result(self, folder, content):
        path = self.path(folder)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return self.read(path)


def imported(path):
    return [replace(each, line=0) for each in read_measurements(path)[0]]


def timings(path):
    return {case: replace(each, line=0) for case, each in read_timings(path.parent).items()}


def labels(path):
    found = read_labels(path)
    return found.values.tolist(), found.files, found.classes


def overlay(path):
    try:
        return parse_selector(str(path))
    except ValueError as error:  # the kernels have no error of their own
        raise InputError(str(error)) from None


def data(path):
    dataset, feeds = load_dataset(path), [Feed("x", (1, 1, 4, 4), np.dtype(np.float32))]
    dataset.check(feeds, (1, 10))
    return dataset.digest, [batch[0].tolist() for batch in dataset.batches(feeds)]


def written(save, *arguments, **keywords):
    save(file := io.BytesIO(), *arguments, **keywords)
    return file.getvalue()


def idx(shape, content):
    return struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape) + content


def image(kind):
    content = cache(lambda: written(PIL.Image.fromarray(PIXELS[0]).save, kind))
    return Sample(f"images/a.{kind}", lambda path: data(path.parent), content)


TABLES = {
    "gemms": Sample("gemms.csv", read_shapes, "name,m,n,k\nup,128,3072,768\ncafé,1,4096,11008\nc,8,16,32\n"),
    "convolutions": Sample(
        "convolutions.csv",
        read_shapes,
        "name,n,h,w,c,k,filter_h,filter_w,pad_h,pad_w,stride_h,stride_w\n"
        "stem,1,224,224,3,64,7,7,3,3,2,2\nlast,8,7,7,512,2048,1,1,0,0,1,1\n",
    ),
    "meter": Sample(
        "meter.csv",
        lambda path: read_log(path, NOW),
        "time (UTC),power (W)\n" + "".join(f"2026-03-01 14:05:0{n},{12.25 + n}\n" for n in range(5)),
    ),
    "unix meter": Sample(
        "unix.csv",
        lambda path: read_log(path, NOW),
        "timestamp,volts,amps\n" + "".join(f"{NOW + n},5.25,{1.5 + n}\n" for n in range(5)),
    ),
    "imported": Sample(
        "imported.csv",
        imported,
        "device,model,precision,batch,macs,weights,latency_ms,power_w\n"
        "Board A,net one,int8,1,4100000000,25500000,12.5,7.25\n"
        "Board A,net two,fp16,16,569000000,4200000,1250.75,\n",
    ),
    "qutibench": Sample(
        "qutibench.csv",
        imported,
        "NN_Topology,HWType,Datatype,batch/thread/stream,lat-comp,GOPS,PruningFactor,top1\n"
        "ResNet50,TX2,FP16,2,25.5,15.44,100,75.1\nCNV,FINN,INT2,1,0.25,0.47,50,86.86\n",
    ),
    "labels": Sample("labels.csv", labels, "file,label\na.png,3\nb.png,0\nc.png,1207\n"),
    "named labels": Sample("names.csv", labels, "file,label\na.png,dog\nb.png,cat\nc.png,dog\n"),
    "timings": Sample(
        "timings.csv", timings, "case,latency_ms,precision,note\nconv-1,0.25,fp16,\ngemm-2,1250.5,fp32,slow\n"
    ),
    "about": Sample(
        "about.csv",
        lambda path: read_about(path.parent),
        "device,sdk,threads,transfers_timed\nBoard A,Kit two,4,yes\n",
    ),
}
TOMLS = {
    "device": Sample(
        "device.toml",
        read_datasheet,
        'name = "Café"\nsource = "its sheet"\ndataflow = true\nbandwidth = "25.6 GB/s"\n'
        'memory = { value = "8 GiB", note = "shared" }\n\n[peak]\nint8 = "4.5 TOP/s"\nfp16 = "512 GFLOP/s"\n',
    ),
    "criteria": Sample(
        "criteria.toml",
        read_criteria,
        "[weights]\ndefault = 1\nprice = 2.5\n\n[require]\nprice = { at_most = 500 }\n\n"
        "[prices]\nh100 = 25000\n\n"
        '[hardware.mine]\nclass = "fpga"\nprice = { score = 4, date = 2026-01-31 }\n',
    ),
    "overlay": Sample(
        "overlay.toml", overlay, "[design]\npe = 16\nsimd = 64\n\n[platform]\nclock_hz = 2.5e8\n"
    ),
}
_CASE = {"name": "a", "role": "proxy", "digest": "d", "sha256": "s", "inputs": ["x"], "outputs": ["y"]}
JSONS = {
    "results": Sample("results.json", read_results, cache(lambda: to_json(fake_results.results()))),
    "profile": Sample("profile.json", read_results, cache(lambda: to_json(fake_results.profile()))),
    "config": Sample(
        "config.json", lambda path: replace(read_architecture(path), name=""), json.dumps(LLAMA, indent=1)
    ),
    "statistics": Sample(
        "counts.json", read_statistics, cache(lambda: to_text([model_statistics(load_model("lstm"))]))
    ),
    "manifest": Sample(
        "kit.json",
        lambda path: read_manifest(path.parent),
        json.dumps({"version": "1", "seed": 0, "size_bytes": 9, "cases": [_CASE | {"memory_bytes": 1}]}),
    ),
    "scheduler": Sample("scheduler.json", scheduler_address, '{"address": "tcp://127.0.0.1:8786"}'),
}
TEXTS = TABLES | TOMLS | JSONS | {"list": Sample("val.txt", labels, "a.png 3\nb.png 0\nc d.png 12\n")}
BINARIES = {
    "idx": Sample("images-idx3-ubyte", data, lambda: idx(PIXELS.shape, PIXELS.tobytes())),
    "gzip": Sample("labels.gz", labels, lambda: gzip.compress(idx((3,), b"\1\2\3"), mtime=0)),
    "npy": Sample("data.npy", data, lambda: written(np.save, PIXELS / 2)),
    "npz": Sample("data.npz", data, lambda: written(np.savez_compressed, x=PIXELS / 2, y=np.arange(3))),
    "kit output": Sample(
        "outputs/a.0.npy",
        lambda path: read_output(path.parents[1], "a", 0, PIXELS.shape).tolist(),
        lambda: written(np.save, PIXELS),
    ),
    **{kind: image(kind) for kind in ("png", "jpeg", "gif", "tiff", "bmp", "webp", "ppm")},
}
SAMPLES = TEXTS | BINARIES
