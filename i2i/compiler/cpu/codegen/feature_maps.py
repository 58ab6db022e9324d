"""Loading and storing feature maps."""

import numpy as np

from i2i.compiler.cpu.codegen import ir
from i2i.compiler.cpu.codegen.activations import apply_activation
from i2i.compiler.cpu.codegen.ir import F32, I32, POINTER, Operand, Value
from i2i.compiler.cpu.kernels import RGB_LANES, Format
from i2i.compiler.cpu.signature import FeatureMapArguments
from i2i.model.layers import Padding

_ELEMENT_TYPES = {"float32": F32, "float16": ir.F16, "uint8": ir.I8, "uint16": ir.I16}


def pad_coordinate(padding: Padding, coordinate: Value, size: Value) -> tuple[Value, Value]:
    """Return the coordinate to load from, and whether the padded value is that one or zero."""
    is_loaded = ir.to_value(padding != "zeros", ir.BOOL) | (coordinate >= 0) & (coordinate < size)
    if padding == "reflect":
        coordinate = ir.minimum(ir.maximum(coordinate, 0 - coordinate), 2 * (size - 1) - coordinate)
    return ir.clamp(coordinate, 0, size - 1), is_loaded


class FeatureMap:
    """The feature map of one image of the batch."""

    def __init__(self, format_: Format, arguments: FeatureMapArguments, image: Operand) -> None:
        self.format, self._arguments = format_, arguments
        self.height, self.width = arguments.height, arguments.width
        self._element = _ELEMENT_TYPES[format_.dtype]
        self._address = arguments.address.convert(POINTER) + image * arguments.image_stride
        self.affine = arguments.affine.convert(POINTER) + image * (8 * format_.channels)

    def get_address(self, y: Operand, x: Operand = 0) -> Value:
        row_offset = (self._arguments.row_mask & y) * self._arguments.row_stride
        address: Value = self._address + row_offset + x * self.format.pixel_bytes
        return address

    def load_stored(self, pixel: Value, channel: Operand, lanes: int) -> Value:
        """Load as float32, without the deferred operations."""
        address = pixel + channel * self.format.element_bytes
        return ir.load(address, self._element * lanes).convert(F32)

    def load_normalized(
        self, pixel: Value, channel: Operand, lanes: int, *, has_next_pixel: bool = False
    ) -> Value:
        """Load with the deferred norm applied. `has_next_pixel` allows an image a wider load."""
        if self.format.is_image:
            stored = ir.load(pixel, self._element * (RGB_LANES if has_next_pixel else 3))
            return self._scale_pixels(stored.shuffle(range(lanes)))
        value = self.load_stored(pixel, channel, lanes)
        if not self.format.deferred_norm:
            return value
        scale = ir.load(self.affine + 4 * channel, value.type)
        shift = ir.load(self.affine + 4 * (self.format.channels + channel), value.type)
        return ir.multiply_add(value, scale, shift)

    def activate(self, value: Value) -> Value:
        return apply_activation(self.format.deferred_activation, value)

    def load(
        self, pixel: Value, channel: Operand, lanes: int, *, has_next_pixel: bool = False
    ) -> Value:
        value = self.load_normalized(pixel, channel, lanes, has_next_pixel=has_next_pixel)
        return self.activate(value)

    def load_rgb_pixels(self, pixel: Value, count: int) -> Value:
        """Load [count, RGB_LANES], with the deferred norm but without the activation."""
        if not self.format.is_image:
            pixels = [pixel + index * self.format.pixel_bytes for index in range(count)]
            return ir.concatenate([self.load_normalized(p, 0, RGB_LANES) for p in pixels])
        indices = [3 * index + channel for index in range(count) for channel in (0, 1, 2, 2)]
        return self._scale_pixels(ir.load(pixel, self._element * (3 * count)).shuffle(indices))

    def store(self, pixel: Value, channel: Operand, value: Value) -> None:
        ir.store(pixel + channel * self.format.element_bytes, value.convert(self._element))

    def store_rgb_pixels(self, pixel: Value, value: Value) -> None:
        """Clamp and round [count, RGB_LANES] into an image."""
        max_value = int(np.iinfo(self.format.dtype).max)
        integers = ir.clamp(value * max_value + 0.5, 0, max_value).convert(I32)
        indices = [lane for lane in range(value.type.lanes) if lane % RGB_LANES < 3]
        ir.store(pixel, integers.convert(self._element).shuffle(indices))

    def _scale_pixels(self, stored: Value) -> Value:
        max_value = int(np.iinfo(self.format.dtype).max)
        return stored.convert(I32, signed=False).convert(F32) * (1 / max_value)
