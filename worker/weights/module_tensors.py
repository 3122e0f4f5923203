"""The stored tensors of one module, as a format's reader sees them."""

import math

import torch
from torch import Tensor

from worker.kernels.quantized import WHOLE_ROW, unpack_codes
from worker.models.quantization import Quantization
from worker.weights.tensor_files import Place, TensorFiles


class ModuleTensors:
    """Tensors are named by what follows `<module>.`. `shape` is that of the unpacked weight."""

    def __init__(
        self,
        files: TensorFiles,
        module: str,
        shape: tuple[int, int],
        quantization: Quantization,
        device: torch.device,
    ) -> None:
        self._files, self.module, self.shape = files, module, shape
        self.quantization, self.device = quantization, device
        self.used: set[str] = set()  # the full names of the tensors that `expect` has checked

    def dtype(self, name: str) -> str | None:
        """The tensor's safetensors dtype, or `None` if there is no such tensor."""
        place = self._files.places.get(f"{self.module}.{name}")
        return place.dtype if place else None

    def expect(self, name: str, shape: tuple[int, ...] | None, *dtypes: str) -> Place:
        """Check that a tensor exists, and has `shape`, if that is given, and one of `dtypes`."""
        place = self._files.find(full_name := f"{self.module}.{name}")
        if place.dtype not in dtypes:
            raise ValueError(f"{place.key} is {place.dtype}, and not {' or '.join(dtypes)}")
        if shape is not None:
            place.check_shape(shape)
        self.used.add(full_name)
        return place

    def block(self, key: str, counts: tuple[int, ...]) -> tuple[int, int]:
        """The rows and columns that share a scale, given `counts` scales down and across.

        The config's sizes decide, because the counts cannot show that the last block is short.
        """
        sizes = {(WHOLE_ROW, WHOLE_ROW), (1, WHOLE_ROW), *self.quantization.blocks}
        outputs, inputs = self.shape
        fitting = {
            (min(rows, outputs), min(cols, inputs))
            for rows, cols in sizes
            if (math.ceil(outputs / rows), math.ceil(inputs / cols)) == counts
        }
        if len(fitting) != 1:
            raise ValueError(
                f"{key} has {list(counts)} scales for a weight of {list(self.shape)}, which "
                f"fits {'several' if fitting else 'none'} of the config's group or block sizes"
            )
        return fitting.pop()

    def read(self, name: str, *ranges: range) -> Tensor:
        return self._files.read(f"{self.module}.{name}", *ranges).to(self.device)

    def scalar(self, name: str, *dtypes: str) -> float:
        place = self.expect(name, None, *dtypes)
        place.check_shape((1,) * len(place.shape))
        return float(self._files.read(f"{self.module}.{name}"))

    def unpack(
        self,
        name: str,
        bits: int,
        lines: range,
        packed: range,
        transposed: bool = False,
        order: list[int] | None = None,
        offset: int = 0,
    ) -> Tensor:
        """Read `[lines, packed]` codes from a matrix of words, each with its first code lowest.

        Words run along the last dimension, or if `transposed`, the first. A word's code `i` is in
        its field `order[i]`. `offset` is added to each word first.
        """
        per_word = (32 if self.dtype(name) == "I32" else 8) // bits
        span = range(packed.start // per_word, math.ceil(packed.stop / per_word))
        words = self.read(name, span, lines).T if transposed else self.read(name, lines, span)
        flat = words.new_empty(words.shape).copy_(words + offset if offset else words).view(-1)
        codes = unpack_codes(flat.view(torch.uint8), bits).view(-1, per_word)
        codes = (codes[:, order] if order else codes).view(len(lines), -1)
        return codes.narrow(1, packed.start % per_word, len(packed))
