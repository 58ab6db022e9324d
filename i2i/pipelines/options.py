"""The options of the batch and live applications. Importing this loads no large library."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from i2i import Translator
    from i2i.formats.models import Model
    from i2i.runtime.scaling import Scale


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options that both applications take."""

    model_names: list[str]
    engine: str
    precision: str
    thread_count: int | None
    pixel_range: str | None
    layout: str | None
    strength: float
    use_temporal_filter: bool
    quality: int | None
    overwrite: bool
    scale: "Scale" = "auto"
    stroke_size: float = 1.0
    can_skip_frames: bool = False  # a live run never does, so that its frame times stay even

    def load_model(self, name: str) -> "Model":
        from i2i.formats.loading import load_model

        return load_model(name, self.pixel_range, self.layout)

    def open_translator(self, model: "Model") -> "Translator":
        from i2i import Translator

        arguments = (model, self.engine, self.precision, self.thread_count)
        return Translator(*arguments, scale=self.scale, stroke_size=self.stroke_size)


@dataclass(frozen=True, kw_only=True)
class LiveOptions:
    camera_address: str = "0"
    size: tuple[int, int] | None = None  # (width, height)
    fps: int | None = None
    is_fixed_size: bool = False
    max_frame_count: int | None = None
    show_window: bool = True
    server_address: str | None = None
    use_virtual_camera: bool = False
    reconnect_seconds: int = 10
    input_recording_path: Path | None = None  # for the untranslated frames
