"""A ring buffer of recent translations. Shared-D's generators and CycleGAN's critics read it.

Every operation has fixed shapes and reads nothing on the host, so a CUDA graph can replay it.
"""

import torch
from torch import Tensor, nn

from i2i.train import distributed


class ImagePool(nn.Module):
    """A module, so that its contents are saved and moved along with the method."""

    def __init__(self, capacity: int, image_size: int, probability: float) -> None:
        super().__init__()
        self._probability = probability
        # The buffers' names are checkpoint keys.
        self.pictures = nn.Buffer(torch.zeros(capacity, 3, image_size, image_size))
        self.pushed = nn.Buffer(torch.tensor(0))

    def mix_batch(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """Replace some `images` with pooled ones. Also return a mask of those that remain."""
        if not self._probability:
            return images, None
        filled_count = self.pushed.clamp(max=len(self.pictures))
        draws, positions = torch.rand(2, len(images), device=images.device)
        is_original = (draws >= self._probability) | (filled_count == 0)
        slots = (positions * filled_count).long().clamp(max=len(self.pictures) - 1)
        return images.where(is_original.view(-1, 1, 1, 1), self.pictures[slots]), is_original

    def push(self, images: Tensor, mask: Tensor | None = None) -> None:
        """Append the `images` where `mask` is true, from every rank, so that all pools agree."""
        mask = images.new_ones(len(images), dtype=torch.bool) if mask is None else mask
        images, mask = map(distributed.all_gather_batch, (images.detach(), mask))
        capacity = len(self.pictures)
        for chunk, is_pushed in zip(images.split(capacity), mask.split(capacity), strict=True):
            # The other images get the following slots, and write back what those hold. No two
            # images have the same slot, so the result does not depend on the order of the writes.
            pushed_count = is_pushed.sum()
            order = is_pushed.cumsum(0).where(is_pushed, pushed_count + (~is_pushed).cumsum(0))
            slots = (self.pushed + order - 1) % capacity
            values = chunk.where(is_pushed.view(-1, 1, 1, 1), self.pictures[slots])
            self.pictures.index_copy_(0, slots, values)
            self.pushed.add_(pushed_count)
