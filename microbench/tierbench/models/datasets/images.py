"""Reads images, from one array or from a file each, and converts them to a model's size, layout and scale."""

import hashlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from tierbench.errors import InputError
from tierbench.graph import shape_text
from tierbench.models.datasets.dataset import array_content
from tierbench.models.feeds import Feed
from tierbench.reading import open_input
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import Shape

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_FILE_BYTES = 2**28
MAX_PIXELS = 2**26
# Pillow opens some other formats by starting external programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
Size: TypeAlias = tuple[int, int]  # height and width
_CHANNEL_COUNTS = (1, 3)


@dataclass(frozen=True)
class Preprocessing:
    """The steps that prepare an image: a resize, a crop, and (pixel / divisor - mean) / deviation."""

    name: str  # a choice of --preprocess, or the name of the config file that it was read from
    divisor: float = 255
    mean: tuple[float, ...] = (0.0,)  # one value per channel, or a single value for all
    deviation: tuple[float, ...] = (1.0,)
    # It takes the model's size. With None, there is no centre crop, and only image files are resized.
    size_before_crop: Callable[[Size], Size] | None = None
    keeps_aspect: bool = False  # resize to cover that size, instead of stretching to it
    round_margin: Callable[[float], int] = round  # libraries differ where the crop cannot be centred
    resample: str = "bilinear"
    bgr: bool = False


def _imagenet_size(size: Size) -> Size:
    """Returns the size before the crop, in ImageNet's ratio: resize to 256, then crop the central 224."""
    return round(size[0] * 256 / 224), round(size[1] * 256 / 224)


PREPROCESSINGS = {
    each.name: each
    for each in (
        Preprocessing("unit"),
        Preprocessing("raw", divisor=1),
        Preprocessing("symmetric", divisor=127.5, mean=(1.0,)),
        Preprocessing(
            "imagenet",
            mean=(0.485, 0.456, 0.406),
            deviation=(0.229, 0.224, 0.225),
            size_before_crop=_imagenet_size,
            keeps_aspect=True,
        ),
    )
}
PREPROCESS_ADVICE = f"choose with --preprocess from {', '.join(PREPROCESSINGS)}"


@dataclass(frozen=True)
class Converter:
    """Applies a preprocessing for one model's input."""

    feed: Feed
    shape: Shape  # height, width, channels
    layout: str  # NCHW, NHWC or flat
    preprocessing: Preprocessing

    @property
    def _size_before_crop(self) -> Size:
        size = self.shape[0], self.shape[1]
        return self.preprocessing.size_before_crop(size) if self.preprocessing.size_before_crop else size

    def reshaping_text(self) -> str:
        size, uncropped, steps = (
            shape_text(self.shape[:2]),
            shape_text(self._size_before_crop),
            self.preprocessing,
        )
        colour = "grey" if self.shape[2] == 1 else "BGR" if steps.bgr else "RGB"
        if steps.keeps_aspect:
            return f"{colour}, resized ({steps.resample}) to cover {uncropped}, centre {size} cropped"
        if uncropped != size:
            return f"{colour}, stretched ({steps.resample}) to {uncropped}, centre {size} cropped"
        return f"{colour}, stretched ({steps.resample}) to {size} if another size"

    def scaling_text(self) -> str:
        steps = self.preprocessing
        text = "pixel" if steps.divisor == 1 else f"pixel / {steps.divisor:g}"
        if any(steps.mean):
            text += f" - {_channels_text(steps.mean)}"
        if set(steps.deviation) != {1}:
            text = f"({text}) / {_channels_text(steps.deviation)}"
        origin = "" if steps.name in PREPROCESSINGS else f", by the model's {steps.name}"
        return f"{'pixel, 0 to 255' if text == 'pixel' else text}, as {self.layout} {self.feed.dtype}{origin}"

    def reshape(self, image: "Image") -> Array:
        """Resizes and crops an image to `shape`. Sizes are rounded as torchvision rounds them."""
        from PIL.Image import Resampling

        height, width, channels = self.shape
        image = image.convert("L" if channels == 1 else "RGB")
        resized_height, resized_width = self._size_before_crop
        size = resized_width, resized_height
        if self.preprocessing.keeps_aspect:
            size = (
                max(resized_width, resized_height * image.width // image.height),
                max(resized_height, resized_width * image.height // image.width),
            )
        left, top = map(self.preprocessing.round_margin, ((size[0] - width) / 2, (size[1] - height) / 2))
        # Only the part that is kept is resized, since all of a very narrow image could fill the memory.
        x_scale, y_scale = image.width / size[0], image.height / size[1]
        box = (
            left * x_scale,
            top * y_scale,
            min((left + width) * x_scale, image.width),
            min((top + height) * y_scale, image.height),
        )
        resample = Resampling[self.preprocessing.resample.upper()]
        return np.asarray(image.resize((width, height), resample, box)).reshape(self.shape)

    def scale(self, pixels: Array) -> Array:
        """Normalizes a batch of NHWC pixels, and converts it to the layout and type of the model's input."""
        steps, channels = self.preprocessing, self.shape[2]
        mean, deviation = (np.array(each[:channels], np.float32) for each in (steps.mean, steps.deviation))
        values: Array = (pixels.astype(np.float32) / np.float32(steps.divisor) - mean) / deviation
        if steps.bgr:
            values = values[..., ::-1]
        if self.layout == "NCHW":
            values = values.transpose(0, 3, 1, 2)
        return np.ascontiguousarray(values, self.feed.dtype).reshape(self.feed.shape)


def _channels_text(values: Sequence[float]) -> str:
    texts = [f"{value:g}" for value in values]
    return texts[0] if len(set(texts)) == 1 else f"({', '.join(texts)})"


def _make_converter(
    source: str, feeds: Sequence[Feed], preprocessing: Preprocessing | None, stored: Shape = ()
) -> Converter:
    """Makes the converter for a model's single input. Raises InputError if images cannot feed it.

    `stored` is the images' height, width and channels, if all share them. It gives the image shape for a
    model whose input is flat.
    """
    feed, *others = feeds
    advice = "save model-ready inputs in a .npz"
    if others:
        raise InputError(f"{source}: images fill one input, and the model has {len(feeds)}; {advice}")
    takes = f"the model's input {feed.name!r} takes {shape_text(feed.shape[1:])} {feed.dtype}"
    found = _image_shape(feed.shape[1:], stored)
    if found is None or (feed.dtype.kind in "biu" and feed.dtype != np.uint8):
        raise InputError(f"{source}: this holds images, but {takes}; {advice}")
    shape, layout = found
    steps = preprocessing or PREPROCESSINGS["unit" if feed.dtype != np.uint8 else "raw"]
    for values in (steps.mean, steps.deviation):
        if len(values) != shape[2] and (len(set(values)) != 1 or len(values) not in _CHANNEL_COUNTS):
            colours = "RGB" if len(values) == 3 else f"{len(values)} channels"
            raise InputError(
                f"{source}: the {steps.name} preprocessing is for {colours}, but {takes}; "
                "choose another with --preprocess"
            )
    if feed.dtype == np.uint8:
        if steps.name in ("unit", "symmetric"):
            raise InputError(
                f"{source}: the {steps.name} preprocessing gives floats, but {takes}; choose raw"
            )
        steps = replace(steps, divisor=1, mean=(0.0,), deviation=(1.0,))  # the model scales them itself
    return Converter(feed, shape, layout, steps)


def channels_last(shape: Shape) -> tuple[Shape, str] | None:
    """Returns a 2-D or 3-D image shape as (height, width, channels), with its layout; or else None."""
    if len(shape) == 2:
        return (*shape, 1), "NHWC"
    if len(shape) == 3 and shape[0] in _CHANNEL_COUNTS:
        return (*shape[1:], shape[0]), "NCHW"
    if len(shape) == 3 and shape[2] in _CHANNEL_COUNTS:
        return shape, "NHWC"
    return None


def _image_shape(wanted: Shape, stored: Shape) -> tuple[Shape, str] | None:
    if len(wanted) != 1:
        return channels_last(wanted)
    squares = [(side := math.isqrt(wanted[0] // channels), side, channels) for channels in _CHANNEL_COUNTS]
    return next(
        ((shape, "flat") for shape in (stored, *squares) if shape and math.prod(shape) == wanted[0]), None
    )


@dataclass(frozen=True, eq=False)
class ImageArray:
    """Images held in one uint8 array. They are resized only if the preprocessing asks for it."""

    source: str
    pixels: Array
    preprocessing: Preprocessing | None
    needs_preprocessing = False  # IDX is MNIST's format, whose convention is pixel / 255

    @property
    def count(self) -> int:
        return len(self.pixels)

    def describe(self, feeds: Sequence[Feed]) -> str:
        _, converter = self._nhwc_and_converter(feeds)
        return (
            f"{converter.reshaping_text()}; {converter.scaling_text()}"
            if converter.preprocessing.size_before_crop
            else converter.scaling_text()
        )

    def verify(self, indices: Array) -> None:
        """Checks nothing, as the array has been read already."""

    def take(self, indices: Array, feeds: Sequence[Feed]) -> list[Array]:
        images, converter = self._nhwc_and_converter(feeds)
        images = images[indices]
        if converter.preprocessing.size_before_crop:
            from PIL.Image import fromarray

            planes = images[..., 0] if images.shape[3] == 1 else images
            images = np.stack([converter.reshape(fromarray(plane)) for plane in planes])
        return [converter.scale(images)]

    def content(self, indices: Array) -> Iterator[bytes]:
        return array_content(self.pixels, indices)

    def _nhwc_and_converter(self, feeds: Sequence[Feed]) -> tuple[Array, Converter]:
        """Returns the pixels as NHWC, and their converter. Raises InputError if they do not fit the model."""
        stored = self.pixels.shape[1:]
        shape, layout = channels_last(stored) or ((1, *stored, 1), "flat")
        converter = _make_converter(self.source, feeds, self.preprocessing, shape)
        height, width, channels = converter.shape
        if channels == 1 and stored == (height * width,):  # a flattened grey image
            shape = converter.shape
        if shape != converter.shape and (not converter.preprocessing.size_before_crop or layout == "flat"):
            raise InputError(
                f"{self.source}: its images are {shape_text(stored)}, but the model's input "
                f"{converter.feed.name!r} takes {shape_text(converter.feed.shape[1:])}; "
                "give data of the model's size"
            )
        images = self.pixels.transpose(0, 2, 3, 1) if layout == "NCHW" else self.pixels
        return images.reshape(-1, *shape), converter


@dataclass(frozen=True, eq=False)
class ImageFiles:
    source: str
    paths: Sequence[Path]
    preprocessing: Preprocessing | None
    notes: Sequence[str]

    @property
    def count(self) -> int:
        return len(self.paths)

    @property
    def needs_preprocessing(self) -> bool:
        return self.preprocessing is None

    def describe(self, feeds: Sequence[Feed]) -> str:
        converter = _make_converter(self.source, feeds, self.preprocessing)
        return "; ".join([converter.reshaping_text(), converter.scaling_text(), *self.notes])

    def verify(self, indices: Array) -> None:
        for index in indices:
            with _open_image(self.paths[index]):  # reads the header alone
                pass

    def take(self, indices: Array, feeds: Sequence[Feed]) -> list[Array]:
        converter = _make_converter(self.source, feeds, self.preprocessing)
        decoded = {}
        for index in dict.fromkeys(indices):
            with _open_image(self.paths[index]) as image:
                decoded[index] = converter.reshape(_as_displayed(image))
        return [converter.scale(np.stack([decoded[index] for index in indices]))]

    def content(self, indices: Array) -> Iterator[bytes]:
        for index in indices:
            with open_input(self.paths[index], "an image", MAX_FILE_BYTES) as file:
                yield hashlib.sha256(file.read()).digest()


@contextmanager
def _open_image(path: Path) -> Iterator["Image"]:
    import PIL.Image

    too_large = f"{path}: the limit for an image is {MAX_PIXELS:,} pixels; shrink it"
    with open_input(path, "an image", MAX_FILE_BYTES) as file, warnings.catch_warnings():
        # Pillow warns about large sizes, which are checked below, and about unusual metadata.
        warnings.simplefilter("ignore")
        try:
            with PIL.Image.open(file, formats=_FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise InputError(too_large)
                if image.mode == "F":
                    raise InputError(f"{path}: its pixels are floats of no known range; save it with 8 bits")
                yield image
        except InputError:
            raise
        except PIL.Image.DecompressionBombError:
            raise InputError(too_large) from None
        except (OSError, ValueError, SyntaxError, EOFError):  # Pillow raises each of these for a bad file
            raise InputError(f"{path}: not an image, or damaged; replace or remove it") from None


def _as_displayed(image: "Image") -> "Image":
    """Turns an image upright, reduces it to 8 bits, and makes its transparent parts white."""
    import PIL.Image
    import PIL.ImageOps

    PIL.ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip and not scale
        return PIL.Image.fromarray((np.asarray(image).clip(0, 2**16 - 1) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        return PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
