"""An exported library through ctypes, with model.h's declarations written out by hand."""

import ctypes

import numpy as np

PIXEL_FORMATS = ["rgb", "bgr", "rgba", "bgra", "gray", "nv12", "nv21", "i420", "rgb_float"]


class Frame(ctypes.Structure):
    _fields_ = (
        ("width", ctypes.c_int),
        ("height", ctypes.c_int),
        ("pixel_format", ctypes.c_int),
        ("planes", ctypes.c_void_p * 3),
        ("row_strides", ctypes.c_ssize_t * 3),
        ("yuv_matrix", ctypes.c_int),
        ("full_range", ctypes.c_int),
    )


def describe_frame(planes, pixel_format="rgb", matrix="bt601", full_range=False):
    return Frame(
        *planes[0].shape[1::-1],
        PIXEL_FORMATS.index(pixel_format),
        tuple(plane.ctypes.data for plane in planes),
        tuple(0 if plane.flags.c_contiguous else plane.strides[0] for plane in planes),
        ["bt601", "bt709"].index(matrix),
        full_range,
    )


def load_library(path):
    library, frame_pointer = ctypes.CDLL(str(path)), ctypes.POINTER(Frame)
    library.model_translate.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int] * 2
    library.model_translate_frame.argtypes = [frame_pointer, frame_pointer, ctypes.c_float]
    library.model_set_scale.argtypes = [ctypes.c_int, ctypes.c_float]
    library.model_set_memory_limit.argtypes = [ctypes.c_size_t]
    library.model_get_precision.restype = ctypes.c_char_p
    return library


def translate_rgb(library, rgb):
    result = np.empty(rgb.shape, np.uint8)
    assert library.model_translate(rgb.ctypes.data, result.ctypes.data, *rgb.shape[1::-1]) == 0
    return result


def translate_planes(library, planes, *frame_format, strength=1):
    results = [np.zeros(plane.shape, plane.dtype) for plane in planes]
    frames = (describe_frame(arrays, *frame_format) for arrays in (planes, results))
    assert library.model_translate_frame(*frames, strength) == 0
    return results
