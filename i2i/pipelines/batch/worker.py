"""Running the jobs of a batch. A job that fails does not affect the others."""

import json
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from i2i.errors import I2IError, PictureError, get_first_line
from i2i.filesystem.manifest import OutputManifest, get_file_version
from i2i.images import ImageSequence, read_image_sequence, write_image_sequence
from i2i.images.arrays import limit_size
from i2i.pipelines.batch.jobs import Job
from i2i.pipelines.video import is_video_file
from i2i.resources import check_memory, get_available_memory_bytes
from i2i.runtime.frame_processor import FrameProcessor

_MAX_CONCURRENT_JOBS = 8
_COPIES_PER_JOB = 3  # of the decoded bytes: for the result, its blend and the encoder


class MemorySemaphore:
    """Limits the concurrent image jobs to those that fit a memory budget."""

    def __init__(self) -> None:
        self._budget_bytes = get_available_memory_bytes() // 2  # the engine may use the other half
        self._reserved_bytes = 0
        self._released = threading.Condition()

    @contextmanager
    def open_reservation(self) -> Iterator[Callable[[int, int, int], None]]:
        """Yield a `check_memory` callback for `read_image_sequence`, and release at the exit."""
        held_bytes = 0

        def acquire_memory(decoded_bytes: int, height: int, width: int) -> None:
            """Block until the job fits the budget or no other job holds a reservation."""
            nonlocal held_bytes
            required_bytes = _COPIES_PER_JOB * decoded_bytes
            with self._released:
                while self._reserved_bytes > max(0, self._budget_bytes - required_bytes):
                    self._released.wait()
                held_bytes = required_bytes
                self._reserved_bytes += required_bytes
            check_memory(decoded_bytes, height, width)

        try:
            yield acquire_memory
        finally:
            with self._released:
                self._reserved_bytes -= held_bytes
                self._released.notify_all()


@dataclass(frozen=True)
class JobResult:
    job: Job
    is_reused: bool = False
    error: str | None = None


@dataclass(frozen=True)
class BatchWorker:
    processor: FrameProcessor
    max_size: int | None = None
    quality: int | None = None
    manifest: OutputManifest | None = None
    settings: str = ""  # everything but the input that determines an output
    is_gray_model: bool = False
    # Decoding that began before the model was loaded. An entry is removed when it is used.
    prefetched: dict[Path, Future[ImageSequence]] = field(default_factory=dict)
    on_video_progress: Callable[[float], None] = lambda fraction: None
    _semaphore: MemorySemaphore = field(default_factory=MemorySemaphore, init=False)

    def run_jobs(self, jobs: Sequence[Job], thread_count: int) -> Generator[JobResult, None, None]:
        """Images run first, concurrently. Closing the generator cancels the pending jobs."""
        image_jobs = [job for job in jobs if not is_video_file(job.input_path)]
        with ThreadPoolExecutor(min(thread_count + 1, _MAX_CONCURRENT_JOBS)) as pool:
            yield from pool.map(self._run_job, image_jobs)
        yield from (self._run_job(job) for job in jobs if is_video_file(job.input_path))

    def _run_job(self, job: Job) -> JobResult:
        prefix = f"cannot translate {job.input_path}:"
        try:
            # Computed first, so that an input that is edited meanwhile does not count as complete.
            fingerprint = json.dumps(
                [self.settings, str(job.input_path.resolve()), *get_file_version(job.input_path)]
            )
            if self.manifest and self.manifest.is_complete(fingerprint, job.output_path):
                return JobResult(job, is_reused=True)
            if is_video_file(job.input_path):
                self._translate_video(job)
            else:
                with self._semaphore.open_reservation() as acquire_memory:
                    self._translate_images(job, acquire_memory)
            if self.manifest:
                self.manifest.add_completion(fingerprint, job.output_path)
            return JobResult(job)
        except I2IError as error:
            message = str(error)
        except OSError as error:
            message = f"{prefix} {get_first_line(error)}; check the path and the free disk space"
        except MemoryError:
            message = f"{prefix} out of memory; reduce it with --max-size"
        except Exception as error:  # OpenCV and ONNX Runtime have their own types, even for memory
            cause = f"{type(error).__name__}: {get_first_line(error)}"
            message = f"{prefix} {cause}; try --max-size or another --engine"
        if job.output_path.is_file():
            message += f" ({job.output_path} is from an earlier run)"
        return JobResult(job, error=message)

    def _translate_images(self, job: Job, acquire_memory: Callable[[int, int, int], None]) -> None:
        if job.input_path in self.prefetched:
            sequence = self.prefetched.pop(job.input_path).result()
        else:
            sequence = read_image_sequence(job.input_path, acquire_memory)
        sequence = replace(sequence, prefers_gray=sequence.prefers_gray or self.is_gray_model)
        translate = self.processor.start_clip() if sequence.is_animation else self.processor
        for index, frame in enumerate(sequence.frames):
            frame = frame.resize(*limit_size(*frame.size, self.max_size))
            try:
                sequence.frames[index] = frame.map_visible(translate)
            except I2IError as error:
                raise PictureError(
                    f"cannot translate {job.input_path}: {error.cause}", error.remedy
                ) from None
        write_image_sequence(job.output_path, sequence, self.quality)

    def _translate_video(self, job: Job) -> None:
        from i2i.pipelines.video.translate import translate_video

        paths = (job.input_path, job.output_path)
        translate_video(*paths, self.processor, self.max_size, self.quality, self.on_video_progress)
