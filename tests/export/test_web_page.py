"""The exported site in headless Chromium and Firefox."""

import base64
import io
import json
import os
import re
import shutil
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import onnx
import pytest
from browser import (
    CHROMIUM,
    FIREFOX,
    launch_chromium,
    open_in_firefox,
    serve_directory,
    serve_like_nginx,
)
from export_support import AUTOENCODER_DIRECTORY, run_export, write_random_model
from PIL import ExifTags, Image
from playwright.sync_api import expect
from random_models import make_random_generator
from support import (
    GRAPH_ENGINE,
    compute_max_abs_error,
    needs_onnx_runtime,
    save_image,
    wait_until,
)

from i2i import Translator
from i2i.bundled import SAMPLES_DIRECTORY
from i2i.export.web.runtime_package import PACKAGE
from i2i.formats.loading import load_model
from i2i.formats.onnx_builder import build_model
from i2i.images import read_image, resize_image
from i2i.model.architectures import ARCHITECTURES
from i2i.model.info import ModelInfo
from i2i.model.layers import Layer

TARBALL = os.environ.get("I2I_WEB_RUNTIME")
PHOTO = read_image(SAMPLES_DIRECTORY / "coffee.jpg").rgb
CAMERA_FRAME = resize_image(PHOTO, 160, 120)
TIMEOUT_MS = 120_000
FAKE_HARDWARE_GPU = """() => {
    Object.defineProperty(GPUAdapterInfo.prototype, "isFallbackAdapter", { get: () => false });
}"""
# Records each image that goes to the kernels' worker, and holds it while `isBlocked` is true.
INTERCEPT_TRANSLATIONS = """() => {
    const post = Worker.prototype.postMessage;
    Object.assign(window, { widths: [], isBlocked: false });
    Worker.prototype.postMessage = async function (message, transfers) {
        widths.push(message.image.width);
        while (isBlocked) await new Promise((resolve) => setTimeout(resolve, 20));
        post.call(this, message, transfers);
    };
}"""

expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    """Chromium with a software GPU, and a fake camera that alternates PHOTO and its flip."""
    if not CHROMIUM:
        pytest.skip("needs Chromium")
    video_path = tmp_path_factory.mktemp("camera") / "camera.mjpeg"
    with video_path.open("wb") as file:
        for frame in (CAMERA_FRAME, CAMERA_FRAME[::-1]):
            Image.fromarray(frame).save(file, "JPEG", quality=95)
    with launch_chromium(
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-video-capture={video_path}",
        "--enable-unsafe-webgpu",
        "--use-webgpu-adapter=swiftshader",
        "--disable-gpu-watchdog",  # it would kill slow shaders
    ) as chromium:
        yield chromium


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return export_site("cartoon", tmp_path_factory.mktemp("site"))


@pytest.fixture
def open_page(browser):
    """Open a site. At teardown, assert that it fetched only its own files and threw no error."""

    @contextmanager
    def open_monitored_page(server, query, permissions):
        with server as base_url, browser.new_context(permissions=permissions) as context:
            context.set_default_timeout(TIMEOUT_MS)
            requests, errors = [], []
            context.on("request", lambda request: requests.append((request.method, request.url)))
            context.on("weberror", lambda error: errors.append(error.error))
            page = context.new_page()
            page.goto(base_url + query)
            expect(page.locator("#engine")).not_to_have_text("Loading the model…")
            yield page
            assert not errors
            assert all(method == "GET" and base_url in url for method, url in requests), requests

    with ExitStack() as stack:
        yield lambda site, query="", permissions=(), serve=serve_directory: stack.enter_context(
            open_monitored_page(serve(site), query, permissions)
        )


def get_tarball():
    if not TARBALL:
        pytest.skip(f"needs I2I_WEB_RUNTIME, the file from `npm pack {PACKAGE}`")
    return TARBALL


def export_site(source, directory):
    run_export("web", source, "-o", directory, "--runtime", get_tarball())
    return directory


def read_canvases(page):
    """Return the input and the output, as RGBA."""
    urls = page.evaluate("['before', 'after'].map(id => document.getElementById(id).toDataURL())")
    files = (io.BytesIO(base64.b64decode(url.partition(",")[2])) for url in urls)
    return [np.asarray(Image.open(file).convert("RGBA")) for file in files]


def drop_file(page, name, data):
    script = """([name, text]) => {
        const dataTransfer = new DataTransfer();
        const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
        dataTransfer.items.add(new File([bytes], name));
        document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
    }"""
    page.evaluate(script, [name, base64.b64encode(data).decode()])


def wait_for_size(page, width, height):
    expect(page.locator("#timing")).to_contain_text(re.compile(rf"^{width}\W{height} "))


def encode_png(image):
    Image.fromarray(image).save(png := io.BytesIO(), "PNG")
    return png.getvalue()


def translate_in_page(page, image):
    """Drop `image` on the page as a PNG. Its size must differ from the previous image's."""
    drop_file(page, "a.png", encode_png(image))
    wait_for_size(page, *image.shape[1::-1])
    return read_canvases(page)[1][..., : image.shape[2]]


def test_page_matches_python_at_odd_sizes(open_page, site):
    page, translator = open_page(site), Translator(engine=GRAPH_ENGINE)
    expect(page.locator("#engine")).to_contain_text("WebAssembly")  # not the software GPU
    for size in ((321, 182), (47, 63), (1, 1)):
        image = resize_image(PHOTO, *size)
        assert compute_max_abs_error(translate_in_page(page, image), translator(image)) <= 1


def test_page_ignores_color_of_transparent_pixels(open_page, site):
    rgba = np.zeros((45, 61, 4), np.uint8)
    rgba[9:30, 20:51] = (200, 90, 30, 255)
    expected = np.asarray(Translator()(Image.fromarray(rgba)))
    actual = translate_in_page(open_page(site), rgba)
    assert compute_max_abs_error(actual[9:30, 20:51], expected[9:30, 20:51]) <= 2


@pytest.mark.parametrize(("architecture", "backend"), [("compact", "webgpu"), ("resnet", "wasm")])
def test_page_matches_python_with_norms_selu_and_reflection(
    open_page, tmp_path, architecture, backend
):
    layers = ARCHITECTURES[architecture].layers(4)
    source = write_random_model(tmp_path / "<img src=x>.onnx", layers)
    page = open_page(export_site(source, tmp_path / "site"), f"?backend={backend}")
    assert page.inner_text("h1") == source.stem
    assert ("WebGPU" in page.inner_text("#engine")) == (backend == "webgpu")
    images = [resize_image(PHOTO, 75, 50), np.full((33, 41, 3), 200, np.uint8), PHOTO[:2, :13]]
    translator = Translator(source, GRAPH_ENGINE)
    for image in images[:1] if backend == "webgpu" else images:  # each size compiles shaders
        assert compute_max_abs_error(translate_in_page(page, image), translator(image)) <= 2


def test_auto_backend_falls_back_to_webassembly_if_webgpu_fails(open_page, site):
    page = open_page(site)
    page.evaluate(FAKE_HARDWARE_GPU)
    page.route("**/ort.webgpu.*", lambda route: route.abort())
    script = "async () => (await (await import('./translator.js')).openTranslator()).backend"
    with page.expect_console_message(lambda message: "WebGPU failed" in message.text):
        assert page.evaluate(script) == "wasm"


def test_page_loads_webgpu_only_after_slow_translation(open_page, site, make_random_image):
    requested_paths = []
    page = open_page(
        site, "index.html", serve=partial(serve_like_nginx, requested_paths=requested_paths)
    )
    page.evaluate(FAKE_HARDWARE_GPU)
    page.evaluate(
        "window.clockMs = window.stepMs = 0; void (performance.now = () => clockMs += stepMs)"
    )
    translate_in_page(page, make_random_image(9, 14))
    assert not [path for path in requested_paths if path.name.startswith(("ort", "model"))]
    page.evaluate("stepMs = 3000")
    with page.expect_request("**/ort.webgpu.*"):
        page.route("**/ort.webgpu.*", lambda route: route.abort())
        translate_in_page(page, make_random_image(9, 15))


def test_page_resizes_images_for_fixed_size_model(open_page, tmp_path):
    export_site(AUTOENCODER_DIRECTORY / "ckpt.pt", tmp_path)
    page = open_page(tmp_path, serve=serve_like_nginx)
    size = json.loads((tmp_path / "i2i.json").read_text())["fixedSide"]
    image = resize_image(PHOTO, size, size)
    expected = Translator(AUTOENCODER_DIRECTORY / "model.onnx")(image)
    assert compute_max_abs_error(translate_in_page(page, image), expected) <= 1
    image = resize_image(PHOTO, 75, 50)
    expected = Translator(AUTOENCODER_DIRECTORY / "model.onnx")(image)
    assert compute_max_abs_error(translate_in_page(page, image), expected) <= 2


@needs_onnx_runtime
def test_page_runs_third_party_graph_that_does_not_compile(open_page, tmp_path):
    text = """<ir_version: 8, opset_import: ["": 13]>
        pooling (float[1, 3, h, w] x) => (float[1, 3, h, w] y) <float[4] scales = {1, 1, 4, 4}> {
            pooled = MaxPool <kernel_shape = [4, 4], strides = [4, 4]> (x)
            enlarged = Resize (pooled, , scales)
            y = Mean (x, enlarged)
        }"""
    onnx.save(onnx.parser.parse_model(text), source := tmp_path / "pooling.onnx")
    options = ("--range", "0..255", "--runtime", get_tarball(), "--no-webgpu")
    run_export("web", source, "-o", tmp_path / "site", *options)
    page, image = open_page(tmp_path / "site"), resize_image(PHOTO, 75, 50)
    assert not (tmp_path / "site" / "kernels.wasm").exists()
    expected = Translator(load_model(source, "0..255"))(image)
    assert compute_max_abs_error(translate_in_page(page, image), expected) <= 1


def test_page_translates_camera_until_stopped(open_page, site):
    page, translator = open_page(site, permissions=["camera"]), Translator(engine=GRAPH_ENGINE)
    seen_orientations = set()
    page.press("#camera", "Enter")
    expect(page.locator("#timing")).to_contain_text(re.compile(r"\d FPS"))
    expect(page.locator("#camera")).to_be_focused()

    def has_shown_both_frames():
        before, after = (canvas[..., :3] for canvas in read_canvases(page))
        assert compute_max_abs_error(after, translator(before)) <= 1
        is_flipped = np.abs(before.astype(int) - CAMERA_FRAME).mean() >= 20
        seen_orientations.add(is_flipped)
        return seen_orientations == {True, False}

    wait_until(has_shown_both_frames)
    page.click("text=Stop camera")
    expect(page.locator("#timing")).to_have_text(re.compile(r"\d ms$"))
    last_timing = page.inner_text("#timing")
    page.wait_for_timeout(300)
    assert page.inner_text("#timing") == last_timing
    assert page.inner_text("#camera") == "Start camera"
    page.select_option("#size", "320")  # applies to the camera, whose last frame is on display
    with page.expect_download() as download:
        page.click("#save")
    assert re.fullmatch(r"camera-[\d-]{17}-cartoon\.png", download.value.suggested_filename)
    translate_in_page(page, resize_image(PHOTO, 400, 30))
    assert page.input_value("#size") == "1280"


def test_page_controls_work_in_subdirectory_without_isolation(open_page, site, tmp_path):
    page = open_page(site.parent, f"{site.name}/", serve=serve_like_nginx)
    expect(page.locator("#engine")).to_have_text("WebAssembly, 1 thread")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # rotated by 90 degrees
    path = save_image(tmp_path / "a.jpg", resize_image(PHOTO, 100, 400), exif=exif)
    page.set_input_files("#file", path)
    wait_for_size(page, 400, 100)
    page.select_option("#size", "320")
    wait_for_size(page, 320, 80)

    def get_visible_canvas_index():
        screenshot = Image.open(io.BytesIO(page.locator("#comparison").screenshot())).convert("RGB")
        visible = resize_image(np.asarray(screenshot), 320, 80).astype(int)
        return np.argmin(
            [np.abs(visible - canvas[..., :3]).mean() for canvas in read_canvases(page)]
        )

    for slider_value, expected_index in (("100", 0), ("0", 1)):
        page.fill("#split", slider_value)
        assert get_visible_canvas_index() == expected_index
    with page.expect_download() as download:
        page.click("text=Save")
    assert np.array_equal(Image.open(download.value.path()).convert("RGBA"), read_canvases(page)[1])
    assert download.value.suggested_filename == "a-cartoon.png"


def test_page_disables_save_and_skips_superseded_sizes(open_page, site, make_random_image):
    page = open_page(site)
    page.evaluate(INTERCEPT_TRANSLATIONS)
    translate_in_page(page, make_random_image(9, 14))
    expect(page.locator("#save")).to_be_enabled()
    page.evaluate("isBlocked = true")
    drop_file(page, "wide.png", encode_png(make_random_image(8, 2100)))
    wait_until(lambda: page.evaluate("widths") == [14, 1280])
    assert page.is_disabled("#save")
    assert page.inner_text("#after-label") == "Translating…"
    for size in ("2048", "640", "320"):
        page.select_option("#size", size)
        page.wait_for_timeout(250)  # beyond the debounce delay
    page.evaluate("isBlocked = false")
    wait_for_size(page, 320, 1)
    assert page.evaluate("widths") == [14, 1280, 320]
    assert page.is_enabled("#save")


def test_page_retries_failed_load_and_keeps_the_image(open_page, site, tmp_path):
    shutil.copytree(site, tmp_path, ignore=shutil.ignore_patterns("ort*"), dirs_exist_ok=True)
    (tmp_path / "i2i.json").write_text("<!doctype html>")
    (tmp_path / "program.json").unlink()
    (tmp_path / "weights.bin").write_bytes((site / "weights.bin").read_bytes()[:-4])
    page = open_page(tmp_path)
    drop_file(page, "a.png", encode_png(resize_image(PHOTO, 30, 20)))
    for name, expected_message in (
        ("i2i.json", "(i2i.json is missing or corrupt)"),
        ("program.json", "(cannot download program.json: the server answered 404)"),
        ("weights.bin", "(weights.bin is missing or corrupt)"),
    ):
        expect(page.locator("#error")).to_contain_text(expected_message)
        shutil.copy(site / name, tmp_path)
        page.click("#retry")
    wait_for_size(page, 30, 20)
    expect(page.locator("#error-bar")).to_be_hidden()


def test_page_offers_chooser_and_sample_on_phone_in_landscape(open_page, site):
    page = open_page(site)
    page.set_viewport_size({"width": 640, "height": 300})
    with page.expect_file_chooser():
        page.click("#placeholder")
    page.click("#sample")
    wait_for_size(page, 512, 512)
    assert page.locator("#comparison").inner_text().split() == ["After", "Before"]
    assert page.locator("#comparison").bounding_box()["height"] > 270


def test_page_applies_stroke_size_like_python(open_page, site):
    page, image = open_page(site), resize_image(PHOTO, 101, 67)
    page.select_option("#stroke-size", "1.5")
    expected = Translator(engine=GRAPH_ENGINE, stroke_size=1.5)(image)
    assert compute_max_abs_error(translate_in_page(page, image), expected) <= 2


@pytest.mark.parametrize("channel_count", [3, 1])
def test_translator_runs_subject_model_at_training_scale(open_page, tmp_path, channel_count):
    generator = make_random_generator([Layer(3, 3, norm=False, add=0)])
    info = ModelInfo(
        kind="subject",
        training_scale=24,
        input_channels=channel_count,
    )
    source = tmp_path / "subject.onnx"
    source.write_bytes(build_model("subject", generator, info=info).onnx_bytes)
    run_export("web", source, "-o", tmp_path / "site", "--no-webgpu")
    page, image = open_page(tmp_path / "site"), resize_image(PHOTO, 101, 67)
    assert page.is_hidden("#stroke-size")
    expected = Translator(source, GRAPH_ENGINE)(image)
    assert (
        compute_max_abs_error(expected, Translator(source, GRAPH_ENGINE, scale="full")(image)) > 20
    )
    assert compute_max_abs_error(translate_in_page(page, image), expected) <= 2


@pytest.mark.skipif(not FIREFOX, reason="needs Firefox")
def test_firefox_matches_python_on_image_and_camera(site):
    pytest.importorskip("marionette_driver")
    translator, image = Translator(engine=GRAPH_ENGINE), resize_image(PHOTO, 161, 93)
    with serve_directory(site) as url, open_in_firefox(url) as page:

        def wait_for_timing(suffix):
            wait_until(
                lambda: page.inner_text("#timing").endswith(suffix) or page.inner_text("#error")
            )
            assert not page.inner_text("#error")

        drop_file(page, "a.png", encode_png(image))
        wait_for_timing(" ms")
        assert compute_max_abs_error(read_canvases(page)[1][..., :3], translator(image)) <= 1
        for suffix in (" FPS", " ms"):  # start, then stop
            page.click("#camera")
            wait_for_timing(suffix)
        before, after = (canvas[..., :3] for canvas in read_canvases(page))
        assert before.any() and before.shape != image.shape
        assert compute_max_abs_error(after, translator(before)) <= 1


def test_page_shows_errors_and_recovers(open_page, site, make_random_image):
    page = open_page(site)
    page.click("text=Start camera")
    expect(page.locator("#error")).to_contain_text("Cannot use the camera")
    drop_file(page, "<b>notes.txt", b"words")
    expect(page.locator("#error")).to_contain_text("Cannot read <b>notes.txt;")
    rgba = np.dstack([make_random_image(9, 14), make_random_image(9, 14)[..., 0]])
    assert np.array_equal(translate_in_page(page, rgba)[..., 3], rgba[..., 3])
    expect(page.locator("#error")).to_be_hidden()
    page = open_page(site, "?backend=abacus")
    expect(page.locator("#error")).to_contain_text('unknown backend "abacus"')


def test_page_discards_image_decoded_after_newer_one(open_page, site, make_random_image):
    page = open_page(site)
    page.evaluate("""() => {
        const decode = createImageBitmap;
        const blocker = new Promise((unblock) => Object.assign(window, { unblock }));
        window.createImageBitmap = (file) => {
            window.createImageBitmap = decode;
            return (window.slowBitmap = blocker.then(() => decode(file)));
        };
    }""")
    drop_file(page, "slow.jpg", (SAMPLES_DIRECTORY / "coffee.jpg").read_bytes())
    translate_in_page(page, make_random_image(9, 14))
    page.evaluate("async () => (unblock(), await slowBitmap, null)")
    assert page.evaluate("async () => (await slowBitmap).width") == 0  # so it was closed
    wait_for_size(page, 14, 9)


def test_page_stops_camera_if_playback_fails(open_page, site):
    page = open_page(site, permissions=["camera"])
    page.evaluate("""() => {
        HTMLMediaElement.prototype.play = async function () {
            [window.track] = this.srcObject.getTracks();
            throw new Error("no frames");
        };
    }""")
    page.click("text=Start camera")
    expect(page.locator("#error")).to_contain_text("no frames")
    assert page.evaluate("track.readyState") == "ended"
