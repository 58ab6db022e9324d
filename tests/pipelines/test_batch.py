import os

import pytest
from cli_runner import call_cli
from support import save_image

from i2i.errors import I2IError
from i2i.pipelines.batch.jobs import Job, plan_jobs
from i2i.pipelines.batch.worker import BatchWorker
from i2i.runtime.frame_processor import FrameProcessor


def test_plan_jobs_applies_image_and_video_formats_separately(tmp_path):
    for name in ("a.jpg", "a.png", "b.webp", "c.avi"):
        (tmp_path / name).touch()
    jobs = plan_jobs([tmp_path], tmp_path / "out", [".MKV", "webp"])
    expected = ["a.jpg.webp", "a.png.webp", "b.webp", "c.mkv"]
    assert [job.output_path for job in jobs] == [tmp_path / "out" / name for name in expected]


def test_plan_jobs_rejects_two_inputs_with_one_output(tmp_path):
    for name in ("a.jpg", "a.png", "a.png.webp"):
        (tmp_path / name).touch()
    with pytest.raises(I2IError, match=r"both be written to .*a\.png\.webp"):
        plan_jobs([tmp_path], tmp_path / "out", ["webp"])


def test_batch_names_a_fifo_and_skips_typescript(tmp_path, make_random_image):
    save_image(tmp_path / "in/a.png", make_random_image(4, 4))
    (tmp_path / "in/index.ts").write_text("export const answer = 42;\n")
    for name in ("x.jpg", "y.ts"):
        os.mkfifo(tmp_path / "in" / name)
    result = call_cli("run", "in", "-o", "out", cwd=tmp_path)
    assert result.returncode == 1 and result.stderr.count("not a regular file") == 2
    assert result.stderr.count("error:") == 2 and (tmp_path / "out/a.png").exists()


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("the arena is out of memory")])
def test_memory_error_fails_only_its_own_file(tmp_path, make_random_image, error):
    def translate(rgb):
        if len(rgb) == 5:
            raise error
        return rgb

    sources = [
        save_image(tmp_path / f"{size}.png", make_random_image(size, size)) for size in (5, 6)
    ]
    jobs = [Job(source, source.with_suffix(".jpg")) for source in sources]
    first, second = BatchWorker(FrameProcessor(translate)).run_jobs(jobs, thread_count=1)
    assert "out of memory" in first.error and second.error is None
