"""Assembling a batch run: plan the jobs, guard the outputs, load the model and report."""

import json
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

from tqdm import tqdm

from i2i import Translator
from i2i.filesystem import check_named_output, guard_outputs
from i2i.formats.locating import find_model
from i2i.formats.models import describe_identity
from i2i.images import read_image_sequence
from i2i.pipelines.batch.jobs import Job, is_single_file_run, plan_jobs
from i2i.pipelines.batch.worker import BatchWorker, JobResult
from i2i.pipelines.options import RunOptions
from i2i.pipelines.processor import create_processor
from i2i.pipelines.video import is_video_file
from i2i.resources import check_memory
from i2i.runtime.frame_processor import has_temporal_filter

log = logging.getLogger(__name__)

_PROGRESS_FORMAT = "{percentage:3.0f}%|{bar}| {n:.0f}/{total} files, {remaining} left"


@dataclass(frozen=True)
class BatchReport:
    translator: Translator
    written_count: int
    reused_count: int
    failed_paths: list[Path]


def run_batch(
    options: RunOptions,
    input_paths: Sequence[Path],
    output_path: Path,
    format_names: Sequence[str],
    max_size: int | None,
    signal_handlers: AbstractContextManager[None],
) -> BatchReport:
    """`signal_handlers` is entered once the model has loaded, before the first write."""
    jobs = plan_jobs(input_paths, output_path, format_names)
    (model_name,), overwrite = options.model_names, options.overwrite
    protected_paths = [*(job.input_path for job in jobs), find_model(model_name)]
    with ExitStack() as stack:
        manifest, prefetched = None, {}
        if is_single_file_run(input_paths, output_path):
            check_named_output(output_path, protected_paths, overwrite=overwrite)
            if not is_video_file(path := input_paths[0]):  # decode while the model loads
                executor = stack.enter_context(ThreadPoolExecutor(1))
                prefetched[path] = executor.submit(read_image_sequence, path, check_memory)
        else:
            output_paths = [job.output_path for job in jobs]
            guard = guard_outputs(output_path, output_paths, protected_paths, overwrite=overwrite)
            manifest = stack.enter_context(guard)
        translator = options.open_translator(options.load_model(model_name))
        has_videos = any(is_video_file(job.input_path) for job in jobs)
        # Recorded in the manifest, so that videos are translated again once OpenCV loads.
        if options.use_temporal_filter and has_videos and not has_temporal_filter():
            options = replace(options, use_temporal_filter=False)
        settings = _serialize_settings(translator, options, max_size) if manifest else ""
        processor = create_processor(options, translator)
        stack.enter_context(signal_handlers)
        is_gray_model = translator.model.info.output_channels == 1
        worker = BatchWorker(
            processor, max_size, options.quality, manifest, settings, is_gray_model, prefetched
        )
        results = _run_with_progress_bar(worker, jobs, translator.threads)
    failed_paths = [result.job.input_path for result in results if result.error]
    reused_count = sum(result.is_reused for result in results)
    written_count = len(jobs) - len(failed_paths) - reused_count
    if written_count or reused_count:
        reuse_note = f"; {reused_count} were done before" if reused_count else ""
        counts = f"{written_count} of {len(jobs)}"
        log.info("wrote %s to %s, with %s%s", counts, output_path, translator, reuse_note)
    return BatchReport(translator, written_count, reused_count, failed_paths)


def _serialize_settings(translator: Translator, options: RunOptions, max_size: int | None) -> str:
    """Everything but the input that determines an output."""
    return json.dumps(
        {
            "version": version("i2i-edge"),
            **describe_identity(translator.model),
            "precision": translator.precision,
            "strength": options.strength,
            "scale": options.scale,
            "stroke_size": options.stroke_size,
            "steady": options.use_temporal_filter,
            "every_frame": not options.can_skip_frames,
            "quality": options.quality,
            "max_size": max_size,
        }
    )


def _run_with_progress_bar(
    worker: BatchWorker, jobs: Sequence[Job], thread_count: int
) -> list[JobResult]:
    results: list[JobResult] = []
    bar = tqdm(total=len(jobs), bar_format=_PROGRESS_FORMAT, disable=None, leave=False, miniters=0)

    def update_progress(video_fraction: float) -> None:
        bar.update(len(results) + video_fraction - bar.n)

    worker = replace(worker, on_video_progress=update_progress)
    with bar, closing(worker.run_jobs(jobs, thread_count)) as pending_results:
        for result in pending_results:
            results.append(result)
            if result.error:
                bar.clear()
                log.error("error: %s", result.error)
            update_progress(0)
    return results
