"""The embedding API: `Translator` for images, and `Stream` for the frames of a video."""

import ctypes
import functools
import os
import weakref
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from i2i.bundled import DEFAULT_MODEL
from i2i.errors import EngineError, PictureError
from i2i.formats.loading import load_model
from i2i.formats.models import Model, NativeLibraryModel, check_precision
from i2i.images.decode import convert_pil_image
from i2i.resources import count_usable_cpus
from i2i.runtime.arrays import FormatOptions
from i2i.runtime.cuda_arrays import CudaArray, is_cuda_array, translate_cuda_array
from i2i.runtime.engines.registry import OpenedEngine, open_engine
from i2i.runtime.frame_processor import FrameProcessor, TranslateFunction
from i2i.runtime.scaling import Scale, Scaling
from i2i.runtime.telemetry import disable_telemetry

MAX_THREAD_COUNT = 256  # the limit of the fused engine's thread pool
_MAX_DEFAULT_THREAD_COUNT = 16  # beyond this a camera frame's strips are mostly overlap
_DEFAULT_OPTIONS = FormatOptions()

type Planes = Sequence[NDArray[np.uint8]]


def get_default_thread_count() -> int:
    return min(count_usable_cpus(), _MAX_DEFAULT_THREAD_COUNT)


class Stream:
    """Translates the frames of one video, with temporal filtering. `Translator.stream` makes it.

    It holds the previous frame, so each video needs its own, called by one thread at a time.
    """

    def __init__(
        self,
        translate: TranslateFunction,
        *,
        strength: float = 1.0,
        options: FormatOptions = _DEFAULT_OPTIONS,
    ) -> None:
        self._processor, self._options = FrameProcessor(translate, strength), options
        self.reset()

    @overload
    def __call__[T: NDArray[Any]](self, frame: T, *, out: T | None = None) -> T: ...
    @overload
    def __call__(self, frame: Planes, *, out: Planes | None = None) -> Planes: ...
    @overload
    def __call__(self, frame: CudaArray, *, out: Any = None) -> Any: ...
    def __call__(self, frame: Any, *, out: Any = None) -> Any:
        """Translate the next 8-bit frame. `out` takes the result, and may be `frame`."""
        parsed = self._options.parse_frame(frame, out)
        if not parsed.is_8_bit_image:
            raise PictureError("a stream takes one 8-bit frame at a time", "give uint8 as HxWx3")
        return parsed.write_rgb(self._process_frame(parsed.read_rgb()[0])[None])

    def reset(self) -> None:
        """Discard the previous frames, as after a seek. A scene cut or a new size does so too."""
        self._process_frame = self._processor.start_clip()


class Translator:
    """Translates images of any size with one model. Threads and forked children may share it.

    `model` is an .onnx file from i2i-export, a checkpoint or a bundled name. `engine` names one,
    or is "auto" for the fastest that can run; the attribute holds the one in use. So does
    `precision`, whose "auto" is fp16 on a GPU where that is accurate, and otherwise the file's own.
    A third-party .onnx file may need `pixel_range` and `layout`.

    The model sees a larger image reduced to a short edge of `scale` pixels, and its change is
    applied at full size. "auto" is a subject model's training scale, and "full" for other models.
    `stroke_size` multiplies the size of what the model draws, in the same way.
    """

    def __init__(
        self,
        model: str | Path | Model = DEFAULT_MODEL,
        engine: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
        *,
        pixel_range: str | None = None,
        layout: str | None = None,
        scale: Scale = "auto",
        stroke_size: float = 1.0,
    ) -> None:
        if precision != "auto":
            check_precision(precision)
        self.threads = get_default_thread_count() if threads is None else threads
        if (
            not isinstance(self.threads, int | np.integer)
            or not 1 <= self.threads <= MAX_THREAD_COUNT
        ):
            raise EngineError(
                f"threads is {threads!r}", f"give an integer from 1 to {MAX_THREAD_COUNT}"
            )
        model = model if isinstance(model, Model) else load_model(model, pixel_range, layout)
        if engine == "native" and isinstance(model, NativeLibraryModel):
            from i2i.runtime.engines.native import read_library_precision

            model = replace(model, precision=read_library_precision(model.path))
        self._scaling = Scaling(model.info, scale, stroke_size)
        with disable_telemetry():
            opened = self._open_engine(engine, model, precision)
        self.model, self.engine, self.precision = model, opened.name, opened.precision
        # None once closed, and in a forked child until its first call.
        self._opened: OpenedEngine | None = opened
        _open_translators.add(self)

    @overload
    def __call__[T: NDArray[Any]](
        self,
        picture: T,
        *,
        bgr: bool = False,
        out: T | None = None,
        pixel_format: str | None = None,
        yuv_matrix: str = "bt601",
        full_range: bool = False,
    ) -> T: ...
    @overload
    def __call__(
        self,
        picture: Planes,
        *,
        out: Planes | None = None,
        pixel_format: str,
        yuv_matrix: str = "bt601",
        full_range: bool = False,
    ) -> Planes: ...
    @overload
    def __call__(self, picture: Image.Image) -> Image.Image: ...
    @overload
    def __call__(
        self,
        picture: CudaArray,
        *,
        bgr: bool = False,
        out: Any = None,
        pixel_format: str | None = None,
        yuv_matrix: str = "bt601",
        full_range: bool = False,
    ) -> Any: ...
    def __call__(
        self,
        picture: Any,
        *,
        bgr: bool = False,
        out: Any = None,
        pixel_format: str | None = None,
        yuv_matrix: str = "bt601",
        full_range: bool = False,
    ) -> Any:
        """Translate an array, a DLPack tensor, YUV planes or a PIL image, to a new one like it.

        An array is HxW, HxWxC or NxHxWxC, with 1, 3 or 4 channels of uint8, uint16 or floats from
        0 to 1. With `bgr`, both arrays are in OpenCV's order. A YUV frame needs `pixel_format`.
        `out` takes the result and is returned; it may be `picture` itself. A CUDA array's result
        stays on the GPU.
        """
        has_format = pixel_format is not None or yuv_matrix != "bt601" or full_range
        if isinstance(picture, Image.Image):
            if bgr or has_format or out is not None:
                raise PictureError(
                    "bgr, out and pixel formats are for arrays", "omit them for a PIL image"
                )
            return convert_pil_image(picture).map_visible(self).to_pil()
        if is_cuda_array(picture):
            if has_format:
                raise PictureError(
                    "pixel formats are for arrays in host memory",
                    "give a CUDA array as RGB, or as BGR with bgr=True",
                )
            if self._scaling.is_explicit:
                raise PictureError(
                    "scale and stroke_size are for arrays in host memory", "resize the CUDA array"
                )
            if not (opened := self._get_engine()).device_engine:
                raise PictureError(f"{self} cannot take a CUDA array", "copy the image to the host")
            return translate_cuda_array(opened.device_engine, picture, bgr, out, opened.min_size)
        frame = FormatOptions(bgr, pixel_format, yuv_matrix, full_range).parse_frame(picture, out)
        # At 16 bits, floats would leave a GPU engine for the CPU.
        rgb = frame.read_rgb(float_bit_depth=max(self._get_engine().bit_depths))
        return frame.write_rgb(self._get_engine().translate(rgb))

    def stream(
        self,
        *,
        strength: float = 1.0,
        bgr: bool = False,
        pixel_format: str | None = None,
        yuv_matrix: str = "bt601",
        full_range: bool = False,
    ) -> Stream:
        """For one video's frames, in order. `strength` runs from 0, the input, to 1."""
        options = FormatOptions(bgr, pixel_format, yuv_matrix, full_range)
        return Stream(self, strength=strength, options=options)

    def get_working_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the width and height at which the model sees an image of that size."""
        return self._scaling.get_working_size(width, height)

    def close(self) -> None:
        """Free the engine, once calls in progress have returned. Later calls raise."""
        _open_translators.discard(self)
        self._opened = None

    def __enter__(self) -> "Translator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned process gets the model, and opens an engine of its own."""
        scale, stroke_size = self._scaling.scale, self._scaling.stroke_size
        create_translator = functools.partial(type(self), scale=scale, stroke_size=stroke_size)
        return create_translator, (self.model, self.engine, self.precision, self.threads)

    def __str__(self) -> str:
        return f"{self.model.name} on the {self.engine} engine"

    def __repr__(self) -> str:
        return f"<Translator: {self}, {self.precision}, {self.threads} thread(s)>"

    def _get_engine(self) -> OpenedEngine:
        if (opened := self._opened) is None:
            if self not in _open_translators:
                raise EngineError("this translator is closed", "make a new one")
            opened = self._opened = self._open_engine(self.engine, self.model, self.precision)
        return opened

    def _open_engine(self, engine: str, model: Model, precision: str) -> OpenedEngine:
        opened = open_engine(engine, model, self.threads, precision)
        return replace(opened, translate=self._scaling.wrap_engine(opened.translate))


_open_translators: weakref.WeakSet[Translator] = weakref.WeakSet()


def _abandon_engines() -> None:
    """An engine's threads and locks do not survive a fork, so a child opens its own."""
    for translator in _open_translators:
        # Never freed, even at exit: ONNX Runtime would wait for threads that are gone.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(translator._opened))
        translator._opened = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_engines)
