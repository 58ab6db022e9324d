"""The embedding API."""

import gc
import inspect
import os
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from PIL import Image
from support import ENGINES, compute_max_abs_error, needs_fused

from i2i import EngineError, I2IError, ModelError, PictureError, Stream, Translator
from i2i.bundled import SAMPLES_DIRECTORY
from i2i.images import read_image

# The numpy engine is Python code from the onnx package: it imports onnx, and has no kernel call.
COMPILED_ENGINES = [engine for engine in ENGINES if engine != "numpy"]


@pytest.fixture(params=ENGINES)
def translate(request):
    return Translator(engine=request.param)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (
            Translator.__init__,
            "model engine precision threads pixel_range layout scale stroke_size",
        ),
        (Translator.__call__, "picture bgr out pixel_format yuv_matrix full_range"),
        (Translator.stream, "strength bgr pixel_format yuv_matrix full_range"),
        (Stream.__call__, "frame out"),
    ],
)
def test_api_keeps_its_parameter_names(function, expected):
    assert list(inspect.signature(function).parameters) == ["self", *expected.split()]


def test_call_returns_new_array_and_preserves_input(translate, make_random_image):
    pixels = make_random_image(20, 30)
    before, first = pixels.copy(), translate(pixels)
    expected = first.copy()
    translate(make_random_image(20, 30))
    assert first.dtype == np.uint8 and first.flags.writeable and first.flags.c_contiguous
    assert np.array_equal(first, expected) and np.array_equal(pixels, before)


def test_batch_matches_single_images(translate, make_random_image):
    batch = make_random_image(3, 17, 12)
    assert np.array_equal(translate(batch), [translate(pixels) for pixels in batch])
    assert translate(batch[:0]).shape == (0, 17, 12, 3)


def test_result_is_independent_of_memory_layout(translate, make_random_image):
    pixels = make_random_image(30, 40)
    pixels.flags.writeable = False
    for view in (pixels[::2, ::-1, ::-1], np.asfortranarray(pixels), pixels.swapaxes(0, 1)):
        assert np.array_equal(translate(view), translate(view.copy(order="C")))


def test_pil_image_keeps_alpha(translate, make_random_image):
    rgb, alpha = make_random_image(9, 14), make_random_image(9, 14)[..., :1]
    actual = translate(Image.fromarray(np.dstack([rgb, alpha])))
    assert np.array_equal(actual, np.dstack([translate(rgb), alpha]))


def test_bgr_reverses_channel_order(translate, make_random_image):
    for rgb in (make_random_image(9, 14), make_random_image(2, 9, 14)):
        actual = translate(rgb[..., ::-1].copy(), bgr=True)
        assert actual.flags.c_contiguous and np.array_equal(actual[..., ::-1], translate(rgb))


@pytest.mark.parametrize("bgr", [False, True])
def test_out_accepts_view_or_input(translate, make_random_image, bgr):
    pixels, canvas = make_random_image(9, 14), np.zeros((20, 20, 4), np.uint8)
    expected, view = translate(pixels, bgr=bgr), canvas[2:11, 3:17, :3]
    assert translate(pixels, bgr=bgr, out=view) is view
    assert np.array_equal(view, expected) and canvas.sum() == expected.sum()
    assert np.array_equal(translate(pixels, bgr=bgr, out=pixels), expected)


def test_invalid_out_is_rejected(make_random_image):
    translate, pixels = Translator(), make_random_image(4, 5)
    read_only = np.broadcast_to(pixels, pixels.shape)
    for out in (
        make_random_image(5, 4),
        make_random_image(1, 4, 5),
        pixels.astype("u2"),
        read_only,
        bytearray(60),
    ):
        with pytest.raises(PictureError, match=r"writeable array, uint8 of shape \(4, 5, 3\)"):
            translate(pixels, out=out)
    with pytest.raises(PictureError, match="for arrays"):
        translate(Image.fromarray(pixels), bgr=True)


@pytest.mark.parametrize("engine", ENGINES)
def test_concurrent_calls_give_correct_pixels_in_constant_memory(engine, make_random_image):
    """benchmarks/interfaces.py does the same with 10,000 larger frames."""
    shared, single_threaded = (
        Translator(engine=engine, threads=2),
        Translator(engine=engine, threads=1),
    )
    scene = make_random_image(48, 48)
    sizes = np.random.default_rng(0).permutation(np.argwhere(np.ones((40, 40))) + 1)[:400]

    def compute_error(size):
        pixels = scene[: size[0], : size[1]]
        return compute_max_abs_error(shared(pixels), single_threaded(pixels))

    rss_mb = []
    with ThreadPoolExecutor(8) as pool:
        for half in np.split(sizes, 2):
            assert max(pool.map(compute_error, half)) <= 1
            rss_mb.append(psutil.Process().memory_info().rss / 1e6)
    assert rss_mb[1] < rss_mb[0] + 20


def test_close_frees_engine_and_invalidates_streams(translate, make_random_image):
    engine, stream = weakref.ref(translate._opened.translate), translate.stream()
    with translate as entered:
        entered(make_random_image(8, 8))
    translate.close()
    gc.collect()
    assert engine() is None
    for call in (translate, stream):
        with pytest.raises(EngineError, match="closed"):
            call(make_random_image(8, 8))


def test_translator_round_trips_through_pickle(translate, make_random_image):
    copy, pixels = pickle.loads(pickle.dumps(translate)), make_random_image(8, 9)
    assert copy.engine == translate.engine and np.array_equal(copy(pixels), translate(pixels))


def test_stream_keeps_separate_state_until_reset(make_random_image):
    translate = Translator()
    scene = read_image(SAMPLES_DIRECTORY / "coffee.jpg").rgb[:96, :128] // 2
    first, second = (scene + make_random_image(96, 128) // 64 for _ in range(2))
    stream, other = translate.stream(), translate.stream(bgr=True)
    assert isinstance(stream, Stream) and np.array_equal(stream(first), translate(first))
    filtered, unfiltered = stream(second), translate(second)
    before = translate(first).astype(int)
    assert np.abs(filtered - before).mean() < 0.8 * np.abs(unfiltered - before).mean()
    buffer = np.empty_like(first)
    for frame in (first, second):  # a camera's loop reuses one buffer
        buffer[...] = frame[..., ::-1]
        other(buffer, out=buffer)
    assert np.array_equal(buffer[..., ::-1], filtered)
    stream.reset()
    assert np.array_equal(stream(second), unfiltered)


def test_stream_applies_strength_and_validates_frames(make_random_image):
    translate, frame = Translator(), make_random_image(12, 16)
    expected = (translate(frame).astype(float) + frame) / 2
    assert compute_max_abs_error(translate.stream(strength=0.5)(frame), expected) <= 0.5
    with pytest.raises(I2IError, match="give 0 to 1"):
        translate.stream(strength=2)
    for invalid_frame in (frame[None], frame.astype(np.uint16)):
        with pytest.raises(PictureError, match="one 8-bit frame"):
            translate.stream()(invalid_frame)


def test_non_array_input_is_rejected_with_its_type(make_random_image):
    for value, cause in (
        ("a.jpg", "a str"),
        (None, "a NoneType"),
        ([make_random_image(2, 2), make_random_image(3, 3)], "sizes"),
    ):
        with pytest.raises(PictureError, match=cause):
            Translator()(value)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((4, 4, 3), "i4"), ((4,), "u1"), ((4, 4, 2), "u1"), ((3, 5, 5), "u1"), ((0, 4, 3), "u1")],
)
def test_invalid_dtype_or_shape_is_rejected(shape, dtype):
    with pytest.raises(PictureError, match="give uint8 RGB"):
        Translator()(np.zeros(shape, dtype))


def test_image_too_large_for_memory_is_rejected(translate):
    with pytest.raises(PictureError, match="GB of memory"):
        translate(np.broadcast_to(np.uint8(0), (10**6, 10**6, 3)))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"engine": "abacus"}, EngineError),
        ({"threads": 0}, EngineError),
        ({"threads": 1.5}, EngineError),
        ({"precision": "int4"}, ModelError),
        ({"model": "monet"}, ModelError),
    ],
)
def test_invalid_arguments_are_rejected(options, error):
    with pytest.raises(error):
        Translator(**options)


@needs_fused
def test_auto_selects_fused_engine():
    assert Translator().engine == "fused"


def run_silently(script, *arguments):
    command = [sys.executable, "-c", f"if True:{script}", *arguments]
    env = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, env=env)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize("engine", ENGINES)
def test_child_forked_during_call_translates_and_exits(engine):
    script = """
        import os, signal, sys, threading, warnings, numpy as np, i2i
        warnings.filterwarnings("ignore", ".*multi-threaded")
        translate = i2i.Translator(engine=sys.argv[1], threads=3)
        pixels = np.random.default_rng(0).integers(0, 256, (128, 160, 3), np.uint8)
        expected, stream, done = translate(pixels), translate.stream(), threading.Event()
        stream(pixels), stream(pixels)

        def translate_until_done():
            while not done.is_set():
                translate(pixels)

        threading.Thread(target=translate_until_done).start()
        statuses = []
        for child_index in range(4):
            if os.fork() == 0:
                signal.alarm(20)
                if child_index % 2:  # the others only exit
                    assert np.array_equal(translate(pixels), expected)
                    assert np.abs(stream(pixels).astype(int) - expected).max() <= 1
                    translate.close()
                sys.exit()
            statuses.append(os.wait()[1])
        done.set()
        assert statuses == [0] * 4, statuses
    """
    run_silently(script, engine)


@pytest.mark.parametrize("engine", COMPILED_ENGINES)
def test_call_releases_gil(engine):
    script = """
        import sys, threading, numpy as np, i2i
        translate = i2i.Translator(engine=sys.argv[1], threads=1)
        pixels = np.zeros((480, 640, 3), np.uint8)
        translate(pixels)
        sys.setswitchinterval(100)  # from here on, only a thread that releases the GIL loses it
        seen, caller = set(), "run"  # the function that calls the kernels

        def translate_repeatedly():  # a busy machine may not schedule the other thread
            for _ in range(200):
                if caller not in seen:
                    translate(pixels)

        worker = threading.Thread(target=translate_repeatedly)
        worker.start()
        while worker.is_alive():
            if frame := sys._current_frames().get(worker.ident):
                seen.add(frame.f_code.co_name)
            worker.join(0.0005)
        assert caller in seen, seen
    """
    run_silently(script, engine)


@pytest.mark.parametrize("engine", COMPILED_ENGINES)
def test_embedding_has_no_output_heavy_imports_or_global_effects(engine):
    script = """
        import sys, i2i
        assert not {"numpy", "PIL"} & sys.modules.keys()
        assert dir(i2i) == sorted(i2i.__all__)
        import logging, os, random, signal, numpy as np
        from PIL import Image
        Image.init()

        def get_global_state():
            return (
                dict(os.environ), os.getcwd(), signal.getsignal(signal.SIGINT), sys.excepthook,
                logging.root.handlers[:], logging.root.level, random.getstate(), np.geterr(),
                np.random.get_state()[1].tobytes(), Image.MAX_IMAGE_PIXELS, dict(Image.OPEN),
                np.float32(1e-40) * np.float32(1) > 0,
            )

        before = get_global_state()
        i2i.Translator(engine=sys.argv[1])(Image.new("RGB", (8, 8)))
        assert get_global_state() == before
        assert not {"torch", "onnx", "cv2", "typer"} & sys.modules.keys()
        import onnx
        onnx.checker.check_model(onnx.load(i2i.bundled.list_bundled_models()["vangogh"]))
    """
    run_silently(script, engine)


@pytest.mark.parametrize("name", ["cartoon", "starry-night", "udnie", "vangogh"])
def test_stream_does_not_restore_noise_that_the_model_removes(name):
    translate, rng = Translator(name), np.random.default_rng(0)
    scene = read_image(SAMPLES_DIRECTORY / "coffee.jpg").rgb[100:196, 200:328]
    frames = (scene + rng.normal(0, 2, (8, *scene.shape))).clip(0, 255).astype(np.uint8)
    filtered, unfiltered = np.stack(list(map(translate.stream(), frames))), translate(frames)
    actual, baseline = (
        np.abs(np.diff(x.astype(int), axis=0)).mean() for x in (filtered, unfiltered)
    )
    assert actual < baseline + 0.1
