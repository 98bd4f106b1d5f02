"""Reads the preprocessing that a model was published with, from the files beside it.

Hugging Face's image processors keep it in preprocessor_config.json, and timm in config.json. Sizes are taken
as proportions, so a model that was exported at another resolution still gets its own crop.
"""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from tierbench.errors import InputError
from tierbench.models.datasets.images import PREPROCESS_ADVICE, Preprocessing, Size
from tierbench.reading import read_json

_HUGGING_FACE_FILE, _TIMM_FILE = "preprocessor_config.json", "config.json"
_MAX_BYTES = 2**26  # a config.json may list thousands of classes
_Filter = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
_FILTERS = get_args(_Filter)  # in the order of Pillow's filter numbers
_MIN_CROP_FRACTION = 0.1
# The processors for which a plain number as `size` is the shortest edge, and not both edges.
_SHORTEST_EDGE_PROCESSORS = (
    "Bit",
    "CLIP",
    "ChineseCLIP",
    "ConvNext",
    "Levit",
    "MobileNet",
    "MobileViT",
    "PoolFormer",
)
_CONVNEXT_MIN_UNCROPPED_SIZE = 384
# Images are always converted to RGB, and label reduction applies only to segmentation masks.
_IGNORED_STEPS = ("do_convert_rgb", "do_reduce_labels")

_Number = Annotated[float, Field(allow_inf_nan=False)]
_Positive = Annotated[_Number, Field(gt=0)]


class _Timm(BaseModel):
    mean: tuple[_Number, ...]
    std: tuple[_Positive, ...]
    interpolation: _Filter = "bicubic"
    crop_mode: Literal["center", "squash"] = "center"
    crop_pct: _Positive = 0.875
    input_size: tuple[int, ...] = ()
    test_crop_pct: _Positive | None = None
    test_input_size: tuple[int, ...] = ()


class _Edges(BaseModel):
    height: PositiveInt | None = None
    width: PositiveInt | None = None
    shortest_edge: PositiveInt | None = None


class _ImageProcessor(BaseModel):
    model_config = ConfigDict(extra="allow")

    kind: str = Field("", validation_alias=AliasChoices("image_processor_type", "feature_extractor_type"))
    do_resize: bool = True
    size: PositiveInt | _Edges | None = None
    resample: Annotated[int, Field(ge=0, lt=len(_FILTERS))] = _FILTERS.index("bilinear")
    crop_pct: _Positive | None = None
    do_center_crop: bool | None = None
    crop_size: PositiveInt | _Edges | None = None
    do_rescale: bool = True
    rescale_factor: _Positive = 1 / 255
    rescale_offset: bool = False
    do_normalize: bool | None = None
    image_mean: _Number | tuple[_Number, ...] | None = None
    image_std: _Positive | tuple[_Positive, ...] | None = None
    include_top: bool = False
    do_flip_channel_order: bool = Field(
        False, validation_alias=AliasChoices("do_flip_channel_order", "do_flip_channels")
    )


def config_files(model: Path) -> list[Path]:
    """Lists the files that may hold a model's preprocessing, best first, without resolving links."""
    folder = model.parent
    folders = [folder, folder.absolute().parent] if folder.absolute().name == "onnx" else [folder]
    paths = (each / name for each in folders for name in (_HUGGING_FACE_FILE, _TIMM_FILE))
    return [path for path in paths if path.is_file()]


def published_preprocessing(model: Path) -> Preprocessing | None:
    """Returns a model's preprocessing, or None. Raises InputError if it cannot be reproduced exactly."""
    for path in config_files(model):
        try:
            config = read_json(path, "a model's configuration", _MAX_BYTES)
            if path.name == _HUGGING_FACE_FILE:
                return _from_image_processor(_ImageProcessor.model_validate(_without_nulls(config)))
            config = _without_nulls(config)
            if "pretrained_cfg" in config or {"mean", "std", "input_size"} <= config.keys():
                return _from_timm(_Timm.model_validate(_without_nulls(config.get("pretrained_cfg", config))))
        except InputError as error:
            raise InputError(f"{error}, or {PREPROCESS_ADVICE}") from None
        except ValidationError as error:
            fault = error.errors()[0]
            raise InputError(f"{path}: {fault['loc'][0]}: {fault['msg']}; {PREPROCESS_ADVICE}") from None
        except ValueError as error:
            raise InputError(f"{path}: {error}; {PREPROCESS_ADVICE}") from None
    return None


def _without_nulls(config: object) -> dict[str, Any]:
    """Drops null fields, so that they get their defaults."""
    if not isinstance(config, dict):
        raise ValueError("it is not a JSON object")
    return {name: value for name, value in config.items() if value is not None}


def _from_timm(config: _Timm) -> Preprocessing:
    test_fraction = config.test_crop_pct or config.crop_pct
    _check_crop(config.crop_pct, test_fraction)

    def resized(size: Size) -> Size:
        is_test_size = size == config.test_input_size[1:] != config.input_size[1:]
        fraction = test_fraction if is_test_size else config.crop_pct
        return math.floor(size[0] / fraction), math.floor(size[1] / fraction)

    return Preprocessing(
        _TIMM_FILE,
        mean=config.mean,
        deviation=config.std,
        size_before_crop=resized,
        keeps_aspect=config.crop_mode == "center",
        resample=config.interpolation,
    )


def _from_image_processor(config: _ImageProcessor) -> Preprocessing:
    for name, value in (config.model_extra or {}).items():
        if name.startswith("do_") and value and name not in _IGNORED_STEPS:
            raise ValueError(f"its step {name} is not supported")
    mean, deviation = _per_channel(config.image_mean), _per_channel(config.image_std)
    if config.do_normalize is False or config.kind.startswith("MobileViT"):  # MobileViT never normalizes
        mean, deviation = (0.0,), (1.0,)
    elif not (mean and deviation):
        raise ValueError("it gives no image_mean and image_std")
    # EfficientNet's own steps: it may subtract 1 after rescaling, and divide by the deviation twice.
    mean = tuple(each + (config.do_rescale and config.rescale_offset) for each in mean)
    deviation = tuple(each**2 if config.include_top else each for each in deviation)
    resized, cropped, keeps_aspect = _resize_and_crop_sizes(config)
    _check_crop(cropped[0] / resized[0], cropped[1] / resized[1])
    return Preprocessing(
        _HUGGING_FACE_FILE,
        divisor=1 / config.rescale_factor if config.do_rescale else 1,
        mean=mean,
        deviation=deviation,
        size_before_crop=lambda size: (
            size[0] * resized[0] // cropped[0],
            size[1] * resized[1] // cropped[1],
        ),
        keeps_aspect=keeps_aspect,
        round_margin=math.floor,
        resample=_FILTERS[config.resample],
        bgr=config.do_flip_channel_order,
    )


def _resize_and_crop_sizes(config: _ImageProcessor) -> tuple[Size, Size, bool]:
    """Returns the size after resizing, the size after cropping, and whether the aspect ratio is kept."""
    crops = config.crop_size is not None if config.do_center_crop is None else config.do_center_crop
    if not crops and not (config.do_resize and config.size):
        return (1, 1), (1, 1), False
    if not config.do_resize:
        raise ValueError("cropping without resizing is not supported")
    size = _edges(config.size, "size")
    if isinstance(config.size, _Edges):
        keeps_aspect = config.size.shortest_edge is not None
    else:
        keeps_aspect = config.kind.startswith(_SHORTEST_EDGE_PROCESSORS) or config.crop_pct is not None
    if config.crop_pct and not crops and size[0] >= _CONVNEXT_MIN_UNCROPPED_SIZE:
        return size, size, False
    fraction = 224 / 256 if config.kind.startswith("Levit") and keeps_aspect else config.crop_pct
    if keeps_aspect and not (crops or fraction):
        raise ValueError("it gives each image a size of its own, and the model takes one size")
    _check_crop(fraction or 1)
    resized = (int(size[0] / fraction), int(size[1] / fraction)) if fraction else size
    return resized, _edges(config.crop_size, "crop_size") if crops else size, keeps_aspect or bool(fraction)


def _edges(size: int | _Edges | None, name: str) -> Size:
    if isinstance(size, int):
        return size, size
    if size and size.shortest_edge:
        return size.shortest_edge, size.shortest_edge
    if size and size.height and size.width:
        return size.height, size.width
    raise ValueError(f"its {name} gives neither a height and a width nor a shortest edge")


def _per_channel(values: float | tuple[float, ...] | None) -> tuple[float, ...]:
    return (values,) if isinstance(values, int | float) else values or ()


def _check_crop(*fractions: float) -> None:
    if not all(_MIN_CROP_FRACTION <= fraction <= 1 for fraction in fractions):
        raise ValueError(f"its crop must keep from {_MIN_CROP_FRACTION:.0%} to all of each edge")
