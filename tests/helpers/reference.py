"""A generator in float64 NumPy, from the definitions alone. It shares no code with the package."""

import numpy as np

MAX_ROUNDING_ERROR = 0.6  # half a level from rounding to 8 bits, and a little from float32


def upsample(x):
    for axis in (0, 1):
        size = x.shape[axis]
        centers = (np.arange(2 * size) + 0.5) / 2 - 0.5
        matrix = np.stack([np.interp(centers, np.arange(size), unit) for unit in np.eye(size)], 1)
        x = np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)
    return x


def convolve_transposed(x, kernel):
    """Each input pixel adds its product with the kernel to the output, at a stride of two."""
    (height, width, _), size = x.shape, kernel.shape[-1]
    out = np.zeros((2 * height + 2, 2 * width + 2, kernel.shape[1]))
    for v, u in np.ndindex(size, size):
        out[v : v + 2 * height : 2, u : u + 2 * width : 2] += x @ kernel[:, :, v, u]
    return out[1:-1, 1:-1]


def convolve(x, layer, tensors):
    if layer.transposed:
        return convolve_transposed(x, tensors["conv"])
    span = layer.dilation * (layer.kernel - 1)
    pads = (span // 2, span - span // 2)
    mode = {"zeros": "constant", "replicate": "edge", "reflect": "reflect"}[layer.padding]
    x = np.pad(x, (pads, pads, (0, 0)), mode)
    windows = np.lib.stride_tricks.sliding_window_view(x, (span + 1, span + 1), (0, 1))
    windows = windows[:: layer.stride, :: layer.stride, :, :: layer.dilation, :: layer.dilation]
    if layer.separable or layer.depthwise:
        x = np.einsum("yxcvu,cvu->yxc", windows, tensors["depthwise"][:, 0])
        return x @ tensors["conv"][:, :, 0, 0].T if layer.separable else x
    return np.tensordot(windows, tensors["conv"], ((2, 3, 4), (1, 2, 3)))


ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "leaky": lambda x: np.where(x > 0, x, 0.2 * x),
    "selu": lambda x: 1.05070098 * np.where(x > 0, x, 1.67326324 * np.expm1(np.minimum(x, 0))),
    "tanh": lambda x: (np.tanh(x) + 1) / 2,
}


def crop_like(x, like):
    return x[: like.shape[0], : like.shape[1]]


def translate(generator, pixels):
    """Translate HxWx3 `pixels`, and return unrounded values in [0, 255]."""
    values = [pixels / 255]
    for layer, tensors in zip(generator.layers, generator.weights, strict=True):
        x = values[-1] * 2 - 1 if layer.signed else values[-1]
        x = convolve(upsample(x) if layer.upsample else x, layer, tensors)
        if layer.norm:
            x = (x - x.mean((0, 1))) / np.sqrt(x.var((0, 1)) + 1e-5) * tensors["gain"]
        x = x + tensors["bias"]
        if layer.shuffle:
            height, width, _ = x.shape
            x = x.reshape(height, width, -1, 2, 2).transpose(0, 3, 1, 4, 2)
            x = x.reshape(2 * height, 2 * width, -1)
        if layer.join is not None:
            x = np.dstack([values[layer.join], crop_like(x, values[layer.join])])
        if layer.mask:
            x, mask = np.dsplit(crop_like(x, pixels), [3])
        x = ACTIVATIONS[layer.activation](x)
        if layer.add is not None:
            x = crop_like(x, values[layer.add]) + values[layer.add]
        if layer.mask:
            alpha = ACTIVATIONS["tanh"](mask)
            x = alpha * x + (1 - alpha) * values[0]
        values.append(x)
    return crop_like(values[-1], pixels).clip(0, 1) * 255
