"""What a prompt's images change for each of its positions."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from worker.models.vision import VisionSpec
from worker.scheduler.step import NewSequence


class ImageRows(NamedTuple):
    """Each array has an entry for each position of the prompt, and one for all later ones."""

    rope_shift: NDArray[np.int32]  # the RoPE position minus the position
    grid_places: NDArray[np.int32]  # [positions, 2], as in `AttentionMetadata`
    lookahead: NDArray[np.int32]  # as in `AttentionMetadata`
    feature: NDArray[np.int32]  # the row of its image's features that a placeholder takes, or -1

    @classmethod
    def of(cls, sequence: NewSequence, spec: VisionSpec) -> "ImageRows":
        size = sequence.prompt_length + 1
        rope_shift, lookahead = np.zeros((2, size), np.int32)
        places, feature = np.zeros((size, 2), np.int32), np.full(size, -1, np.int32)
        for image in sequence.images:
            span, index = slice(image.start, image.end), np.arange(image.tokens)
            feature[span][np.array(sequence.tokens[span]) == spec.image_token] = index
            if spec.bidirectional != "none":
                lookahead[span] = index[::-1]
            if spec.rope_axes:  # all of an image is at one position, and text resumes past its grid
                places[span] = np.stack(np.divmod(index, image.cols), axis=1)
                rope_shift[span] -= index
                rope_shift[image.end :] -= image.tokens - max(image.rows, image.cols)
        return cls(rope_shift, places, lookahead, feature)
