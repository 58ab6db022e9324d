"""A gray model's output, and a gray file that stays gray, are written with one channel."""

from cli_runner import call_cli
from PIL import Image
from support import make_random_network, save_image

from i2i.formats.onnx_builder import build_model
from i2i.model.architectures import build_edge
from i2i.model.gray import set_image_channels
from i2i.model.info import ModelInfo


def test_run_writes_one_channel_only_if_the_result_has_no_color(tmp_path, make_random_image):
    generator = make_random_network(set_image_channels(build_edge(4), 1, 1)).fold_weights()
    model = build_model("m", generator, info=ModelInfo(input_channels=1, output_channels=1))
    (tmp_path / "gray.onnx").write_bytes(model.onnx_bytes)
    save_image(tmp_path / "color.png", pixels := make_random_image(16, 16))
    save_image(tmp_path / "gray.png", pixels[..., 0])
    save_image(tmp_path / "black.png", 0 * pixels)
    for arguments, expected in {
        "color.png -m gray.onnx -o out.jpg": "L",
        "color.png -m gray.onnx -o out.pgm": "L",
        "color.png -m gray.onnx -o out.ppm": "RGB",
        "color.png -m gray.onnx --strength 0.5 -o out.png": "RGB",
        "gray.png -m gray.onnx --strength 0.5 -o out.bmp": "L",
        "gray.png --strength 0 -o out.png": "L",
        "gray.png -o out.png": "RGB",
        "black.png --strength 0 -o out.png": "RGB",
    }.items():
        call_cli("run", *arguments.split(), cwd=tmp_path, check=True)
        with Image.open(tmp_path / arguments.split()[-1]) as result:
            assert result.mode == expected, arguments
