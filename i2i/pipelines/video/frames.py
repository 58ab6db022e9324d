"""Decoded frames to RGB as a player shows them (oriented, deinterlaced, in SDR), and back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import av
import numpy as np

from i2i.images import ImageArray
from i2i.images.arrays import fit_within, limit_size, to_8_bits
from i2i.images.color_space import (
    BT709,
    HDR_TRANSFERS,
    UNSPECIFIED,
    WIDE_PRIMARIES,
    ColorSpace,
)
from i2i.images.pixel_formats import FrameFormat
from i2i.runtime.conversions import convert_from_rgb, convert_to_rgb
from i2i.runtime.tone_mapping import convert_frame_to_srgb

_Filter = tuple[str, str | None]

LIMITED_RANGE, FULL_RANGE = 1, 2
_BT470BG, _BT601 = 5, 6
# What the generated conversions take. They are several times as fast as FFmpeg's accurate ones.
_I420_FORMATS = ("yuv420p", "yuvj420p")
_MATRIX_NAMES = {BT709: "bt709", _BT470BG: "bt601", _BT601: "bt601"}
# FFmpeg's fast path is one 8-bit value too dark. Like that path, these flags replicate chroma.
_UNSCALED_FLAGS = "flags=neighbor+accurate_rnd+full_chroma_int:in_chroma_loc=center"
_SCALED_FLAGS = "flags=bicubic+accurate_rnd+full_chroma_int"
# Indexed by [needs_16_bits][has_alpha].
_RGB_FORMATS = (("rgb24", "rgba"), ("rgb48le", "rgba64le"))


@dataclass(frozen=True)
class ColorMetadata:
    """The tags that make a player display the RGB frames as it did the source."""

    primaries: int = BT709
    transfer: int = BT709
    is_tagged: bool = True
    pixel_aspect: Fraction = Fraction(1)


@dataclass(frozen=True)
class VideoFrame:
    rgb: ImageArray
    pts: int  # in the stream's time base, like the duration
    duration: int
    color_metadata: ColorMetadata
    alpha: ImageArray | None = None


def _parse_display_matrix(frame: av.VideoFrame) -> list[_Filter]:
    """The filters that apply the frame's rotation and mirroring."""
    if not (side_data := frame.side_data.get("DISPLAYMATRIX")):
        return []
    (a, b), (c, d) = np.frombuffer(side_data, np.int32).reshape(3, 3)[:2, :2].tolist()
    is_transposed = abs(b) > abs(a)
    x_scale, y_scale = (c, b) if is_transposed else (a, d)
    steps = {"transpose": is_transposed, "hflip": x_scale < 0, "vflip": y_scale < 0}
    return [(name, None) for name, is_needed in steps.items() if is_needed]


def get_wide_color_space(frame: av.VideoFrame) -> ColorSpace | None:
    if frame.color_primaries not in WIDE_PRIMARIES and frame.color_trc not in HDR_TRANSFERS:
        return None
    space = ColorSpace.from_codes(frame.color_primaries, frame.color_trc)
    is_high_depth_full_range = (
        frame.color_range == FULL_RANGE and frame.format.components[0].bits > 8
    )
    if frame.format.is_rgb or is_high_depth_full_range:
        return space
    return replace(space, peak_fraction=255 * 256 / 65535)  # where FFmpeg's scaler puts white


def get_untagged_matrix(width: int, height: int) -> int:
    """The YUV matrix that players assume: BT.601 at SD sizes and BT.709 at HD."""
    return BT709 if width >= 1280 or height > 576 else _BT601


def view_plane_rows(frame: av.VideoFrame) -> list[ImageArray]:
    """The bytes of each plane of a planar format, without the padding of its rows."""
    sample_bytes = (frame.format.components[0].bits + 7) // 8
    return [
        np.ndarray(
            (plane.height, plane.width * sample_bytes), np.uint8, plane, 0, (plane.line_size, 1)
        )
        for plane in frame.planes
    ]


def convert_from_frame(
    frame: VideoFrame, pixel_format: str, matrix: int, color_range: int
) -> av.VideoFrame:
    """`matrix` and `color_range` apply if `pixel_format` is YUV."""
    height, width, _ = frame.rgb.shape
    if pixel_format == "yuv420p":
        image = av.VideoFrame(width, height, pixel_format)
        image.colorspace, image.color_range = matrix, color_range
        i420 = FrameFormat("i420", _MATRIX_NAMES[matrix], color_range == FULL_RANGE)
        convert_from_rgb(frame.rgb, i420, view_plane_rows(image))
        return image
    samples = frame.rgb if frame.alpha is None else np.dstack([frame.rgb, frame.alpha])
    image = av.VideoFrame.from_numpy_buffer(samples, "rgb24" if frame.alpha is None else "rgba")
    colors = {
        "dst_colorspace": "ITU709" if matrix == BT709 else "ITU601",
        "dst_color_range": "JPEG" if color_range == FULL_RANGE else "MPEG",
    }
    is_yuv = pixel_format.startswith("yuv")
    return image.reformat(format=pixel_format, interpolation="AREA", **(colors if is_yuv else {}))


def _build_filter_graph(frame: av.VideoFrame, filters: Sequence[_Filter]) -> av.filter.Graph:
    graph = av.filter.Graph()
    source = graph.add(
        "buffer",
        f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:"
        f"time_base={frame.time_base or Fraction(1)}:"
        f"colorspace={frame.colorspace}:range={frame.color_range}",
    )
    nodes = (graph.add(name, options) for name, options in filters)
    graph.link_nodes(source, *nodes, graph.add("buffersink")).configure()
    return graph


class RgbConverter:
    """A frame whose shape differs from that of `first_frame` is scaled to fit inside it.

    `field_order`, "tff" or "bff", marks every frame as interlaced.
    """

    def __init__(
        self,
        first_frame: av.VideoFrame,
        pixel_aspect: Fraction,
        max_size: int | None,
        has_alpha: bool,
        field_order: str | None = None,
    ) -> None:
        self._first_size, self._has_alpha = (first_frame.width, first_frame.height), has_alpha
        self._size = limit_size(*self._first_size, max_size)
        if is_resized := self._size != self._first_size:  # every player supports even sizes
            self._size = (max(2, self._size[0] // 2 * 2), max(2, self._size[1] // 2 * 2))
        self._orientation_filters = _parse_display_matrix(first_frame)
        if ("transpose", None) in self._orientation_filters:
            pixel_aspect = 1 / pixel_aspect
        # Tools other than players assume BT.601 for all untagged video. So HD video stays
        # untagged, and its colors shift in neither.
        self._assumed_matrix = get_untagged_matrix(*self._first_size)
        is_sd = self._assumed_matrix != BT709
        is_tagged = is_sd or is_resized or first_frame.colorspace != UNSPECIFIED
        primaries, transfer = (
            BT709 if get_wide_color_space(first_frame) or code in (0, UNSPECIFIED) else code
            for code in (first_frame.color_primaries, first_frame.color_trc)
        )
        self._color_metadata = ColorMetadata(primaries, transfer, is_tagged, pixel_aspect)
        self._graph: av.filter.Graph | None = None
        self._input_format: tuple[object, ...] = ()
        self._color_space: ColorSpace | None = None
        self._i420_format: FrameFormat | None = None  # set if the graph leaves frames in YUV
        self._field_order, self._is_interlaced = field_order, field_order is not None

    def convert_frame(self, frame: av.VideoFrame, width_scale: Fraction) -> Iterator[VideoFrame]:
        """`width_scale` is this frame's pixel aspect ratio divided by the first one's."""
        if frame.colorspace == UNSPECIFIED and not frame.format.is_rgb:
            frame.colorspace = self._assumed_matrix
        is_interlaced = self._is_interlaced or frame.interlaced_frame
        color_space = get_wide_color_space(frame)
        input_format = (
            *(frame.width, frame.height, width_scale, is_interlaced),
            *(frame.format.name, frame.colorspace, frame.color_range, color_space),
        )
        if input_format != self._input_format:
            yield from self.flush()
            self._input_format, self._color_space, self._is_interlaced = (
                input_format,
                color_space,
                is_interlaced,
            )
            self._configure_graph(frame, width_scale)
        yield from self._filter_frame(frame)

    def flush(self) -> Iterator[VideoFrame]:
        return self._filter_frame(None)

    def _configure_graph(self, frame: av.VideoFrame, width_scale: Fraction) -> None:
        filters: list[_Filter] = [("setfield", self._field_order)] if self._field_order else []
        if self._is_interlaced:
            filters.append(("bwdif", "mode=send_frame:deint=interlaced"))
        size = self._size
        display_width = frame.width * width_scale
        if display_width / frame.height != Fraction(*self._first_size):
            size = fit_within(float(display_width), frame.height, *size)
        is_unscaled = size == (frame.width, frame.height)
        # Mirroring an odd size would misalign the chroma planes.
        keeps_chroma = not self._orientation_filters or frame.width % 2 == frame.height % 2 == 0
        is_i420 = frame.format.name in _I420_FORMATS and frame.colorspace in _MATRIX_NAMES
        if is_i420 and is_unscaled and keeps_chroma and not (self._color_space or self._has_alpha):
            is_full_range = frame.color_range == FULL_RANGE or frame.format.name == "yuvj420p"
            self._i420_format = FrameFormat("i420", _MATRIX_NAMES[frame.colorspace], is_full_range)
        else:
            self._i420_format = None
            flags = _UNSCALED_FLAGS if is_unscaled else _SCALED_FLAGS
            filters.append(("scale", f"w={size[0]}:h={size[1]}:{flags}"))
            filters.append(("format", _RGB_FORMATS[self._color_space is not None][self._has_alpha]))
        filters += self._orientation_filters
        if ("vflip", None) in filters:  # which only makes the row strides negative
            filters.append(("copy", None))
        self._graph = _build_filter_graph(frame, filters)

    def _convert_samples(self, frame: av.VideoFrame) -> tuple[ImageArray, ImageArray | None]:
        """The RGB and the alpha of a frame from the graph."""
        if self._i420_format:
            return convert_to_rgb(view_plane_rows(frame), self._i420_format), None
        samples = frame.to_ndarray()
        rgb = np.ascontiguousarray(samples[..., :3])
        if self._color_space:
            rgb = convert_frame_to_srgb(rgb, self._color_space)
        return rgb, to_8_bits(samples[..., 3]) if self._has_alpha else None

    def _filter_frame(self, frame: av.VideoFrame | None) -> Iterator[VideoFrame]:
        if self._graph is None:
            return
        self._graph.push(frame)
        while True:
            try:
                filtered = self._graph.pull()
            except (av.BlockingIOError, av.EOFError):
                return
            rgb, alpha = self._convert_samples(filtered)
            ticks_per_frame = 2 if self._is_interlaced else 1  # the deinterlacer counts fields
            pts = filtered.pts // ticks_per_frame
            duration = (filtered.duration or 0) // ticks_per_frame
            yield VideoFrame(rgb, pts, duration, self._color_metadata, alpha)
