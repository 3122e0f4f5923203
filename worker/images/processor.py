"""From an image file's bytes to the vision tower's inputs."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import PIL.Image
import PIL.ImageOps
import transformers

from worker.config import EngineConfig
from worker.models.files import PROCESSOR_FILES, locate
from worker.models.vision import Grid, VisionSpec

FORMATS = "PNG", "JPEG", "WEBP", "GIF"
MAX_PIXELS = 50_000_000


def count_pixels(data: bytes) -> int:
    """By the file's header alone. Raises `ValueError` with the cause."""
    with _opened(data) as image:
        return image.width * image.height


def decode(data: bytes) -> PIL.Image.Image:
    """The image as transformers' `load_image` gives it. Raises `ValueError` with the cause."""
    with _opened(data) as image:
        return PIL.ImageOps.exif_transpose(image).convert("RGB")


@contextmanager
def _opened(data: bytes) -> Iterator[PIL.Image.Image]:
    try:
        image = PIL.Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise PIL.Image.DecompressionBombError
        yield image
    except PIL.UnidentifiedImageError:
        raise ValueError("it is not a PNG, JPEG, WebP or GIF file") from None
    except PIL.Image.DecompressionBombError:
        raise ValueError(f"it has more than {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ValueError(f"it is cut off or damaged: {error!s:.200}") from error


class ImageProcessor:
    """The model's own image processor, with `--mm-processor-kwargs`.

    The constructor raises `ValueError` if the model has none, or if an option is not one of its.
    """

    def __init__(self, config: EngineConfig, spec: VisionSpec) -> None:
        folder, options = locate(config.model), config.mm_processor_kwargs
        if not any((folder / name).is_file() for name in PROCESSOR_FILES):
            raise ValueError(f"the model has no {PROCESSOR_FILES[0]}")
        self._spec, self._fixed = spec, spec.processor_options
        # Named only here, since importing it takes seconds, which a text model should not pay.
        self._processor = transformers.AutoImageProcessor.from_pretrained(
            folder, backend="pil", trust_remote_code=False, **options
        )
        allowed = self._processor.valid_kwargs.__annotations__.keys() - self._fixed.keys()
        if unknown := options.keys() - allowed:
            raise ValueError(f"--mm-processor-kwargs has {min(unknown)!r}, which is not supported")

    def __call__(self, data: bytes) -> Any:
        """The processor's output for one image. Raises `ValueError` with the cause."""
        return self._processor([decode(data)], return_tensors="pt", **self._fixed)

    def grid(self, data: bytes) -> Grid:
        """The grid of the image's tokens. This skips the slow arithmetic on pixels."""
        options = {"do_rescale": False, "do_normalize": False, **self._fixed}
        return self._spec.grid(self._processor([decode(data)], return_tensors="pt", **options))
