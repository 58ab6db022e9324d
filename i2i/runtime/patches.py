"""Translating only some blocks of a frame, which a model with a bounded receptive field allows."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from i2i.compiler.cpu.codegen.temporal import BLOCK_SIZE
from i2i.images import ImageArray
from i2i.runtime.opencv import cv2
from i2i.runtime.temporal_kernels import Array

_MAX_AREA_FRACTION, _MAX_PATCH_COUNT = 0.5, 32  # beyond these, the whole frame costs little more

type _Box = tuple[slice, slice]


class Patch(NamedTuple):
    crop: _Box  # what the model sees, in pixels
    result: _Box  # the part of the frame for which that is enough context
    blocks: _Box  # in blocks: `result` without its outermost ones, across which it fades out


def plan_patches(block_mask: Array, patch_margin: int | None) -> list[Patch] | None:
    """Cover the blocks of `block_mask` and their neighbors. None if that saves too little."""
    if not block_mask.any():
        return []
    if patch_margin is None:
        return None
    margin = math.ceil(patch_margin / BLOCK_SIZE)
    grown = cv2.dilate(block_mask.astype(np.uint8), np.ones((2 * margin + 3,) * 2, np.uint8))
    boxes = cv2.connectedComponentsWithStats(grown)[2][1:, :4]
    area_fraction = (boxes[:, 2] * boxes[:, 3]).sum() / block_mask.size
    if area_fraction > _MAX_AREA_FRACTION or len(boxes) > _MAX_PATCH_COUNT:
        return None

    def inset_box(box: list[int], inset: int, unit: int) -> _Box:
        """An edge of the frame needs no context, so it is not inset."""
        rows, columns = (
            slice(unit * (start and start + inset), unit * (stop if stop == end else stop - inset))
            for start, stop, end in (
                (box[1], box[1] + box[3], block_mask.shape[0]),
                (box[0], box[0] + box[2], block_mask.shape[1]),
            )
        )
        return rows, columns

    return [
        Patch(
            inset_box(box, 0, BLOCK_SIZE),
            inset_box(box, margin, BLOCK_SIZE),
            inset_box(box, margin + 1, 1),
        )
        for box in boxes.tolist()
    ]


def translate_patches(
    frame: ImageArray, patches: list[Patch], translate: Callable[[ImageArray], ImageArray]
) -> ImageArray:
    """Return `frame`, translated inside the `result` of each patch."""
    if not patches:
        return frame
    result, scratch = frame.copy(), np.empty_like(frame)
    for patch in patches:
        scratch[patch.crop] = translate(np.ascontiguousarray(frame[patch.crop]))
        result[patch.result] = scratch[patch.result]
    return result
