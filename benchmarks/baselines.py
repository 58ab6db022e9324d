"""The variants of each runtime that race.py times, as functions from a uint8 batch to another."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import functools
import itertools
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import MNN
import ncnn
import numpy as np
import onnx
import onnxruntime as ort
import openvino as ov
import torch
from onnxruntime import quantization
from torch import Tensor, nn
from torch_baseline import TorchBaseline

from i2i import Translator
from i2i.bundled import list_sample_images
from i2i.export.quantization import quantize_static
from i2i.formats.onnx_builder import (
    INPUT_NAME,
    OnnxGraphOptions,
    build_model,
    build_proto,
    finalize_proto,
)
from i2i.images import ImageArray, from_planes, read_image, resize_image, to_planes
from i2i.model.layers import Generator

type Variants = Iterator[tuple[str, Callable[[ImageArray], ImageArray]]]
INT8_OPERATOR_TYPES = {"convolutions": ["Conv", "ConvTranspose"], "all": None}


@dataclass(frozen=True, eq=False)
class BenchmarkCase:
    generator: Generator
    batch_size: int
    size: tuple[int, int]  # height and width
    thread_count: int
    precision: str = "fp32"

    @functools.cached_property
    def graphs(self) -> dict[str, bytes]:
        """ONNX graphs by variant, without the export's centered norms, which slow a baseline."""
        has_upsampling = any(layer.upsample for layer in self.generator.layers)
        protos = {}
        for upsampling in ("fused", "unfused") if has_upsampling else ("fused",):
            proto = build_proto(
                self.generator,
                OnnxGraphOptions(upsampling, centered_norm_count=0, constant_kernels=True),
            )
            if self.precision != "int8":
                protos[upsampling] = proto
                continue
            for name, operator_types in INT8_OPERATOR_TYPES.items():
                protos[f"{upsampling}, {name}"] = quantize_for_x86(proto, operator_types)
        return {
            name: finalize_proto(name, proto, (), "uint8").onnx_bytes
            for name, proto in protos.items()
        }


def quantize_for_x86(proto: onnx.ModelProto, operator_types: list[str] | None) -> onnx.ModelProto:
    """Unsigned activations and signed weights, as x86's dot products take them."""
    images = (resize_image(read_image(path).rgb, 256, 256) for path in list_sample_images())
    unsigned = quantization.QuantType.QUInt8
    return quantize_static(
        proto, images, op_types_to_quantize=operator_types, activation_type=unsigned
    )


def build_fused_variants(case: BenchmarkCase) -> Variants:
    model = build_model("benchmark", case.generator)
    yield "Translator", Translator(model, "fused", case.precision, case.thread_count)


def build_onnx_runtime_variants(case: BenchmarkCase) -> Variants:
    if case.precision == "bf16":
        return
    shape = (case.batch_size, *case.size)
    for name, graph in case.graphs.items():
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = case.thread_count, 3
        # Its threads spin during a call, which is fastest, but must stop before the next candidate.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        for axis, extent in zip(("batch", "height", "width"), shape, strict=True):
            options.add_free_dimension_override_by_name(axis, extent)
        session = ort.InferenceSession(graph, options)
        yield name, lambda batch, s=session: s.run(None, {INPUT_NAME: batch})[0]


def build_openvino_variants(case: BenchmarkCase) -> Variants:
    core = ov.Core()
    # By default it computes in bf16 wherever the CPU has it.
    hints = {"fp32": ["f32"], "bf16": ["bf16"], "int8": ["f32", "bf16"]}[case.precision]
    for (name, graph), hint in itertools.product(case.graphs.items(), hints):
        model = core.read_model(graph)
        model.reshape([case.batch_size, *case.size, 3])
        settings = {
            "INFERENCE_PRECISION_HINT": hint,
            "INFERENCE_NUM_THREADS": case.thread_count,
            "PERFORMANCE_HINT": "LATENCY",
        }
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        yield f"{name}, {hint}", lambda batch, r=request: r.infer([batch])[0]


def build_torch_compile_variants(case: BenchmarkCase) -> Variants:
    if case.precision == "int8":  # which needs another package
        return
    torch.set_num_threads(case.thread_count)
    has_norm = any(layer.norm for layer in case.generator.layers)
    dtype = torch.bfloat16 if case.precision == "bf16" else torch.float32
    for norm in ("instance norm", "group norm") if has_norm else ("instance norm",):
        network = TorchBaseline(case.generator, case.size, norm == "group norm")

        def translate(batch: Tensor, network: nn.Module = network) -> Tensor:
            planes = batch.permute(0, 3, 1, 2) / 255  # channels-last in memory
            return (network(planes.to(dtype)).permute(0, 2, 3, 1).float() * 255 + 0.5).byte()

        network.to(dtype, memory_format=torch.channels_last)
        compiled = torch.compile(translate, dynamic=False, options={"freezing": True})
        compiled = torch.no_grad()(compiled)
        yield norm, lambda batch, f=compiled: f(torch.from_numpy(batch)).numpy()


def export_baseline_onnx(network: TorchBaseline, shape: list[int], path: Path) -> None:
    torch.onnx.export(network, (torch.rand(shape),), path, external_data=False, verbose=False)


def build_ncnn_variants(case: BenchmarkCase) -> Variants:
    if case.precision == "int8":  # whose tools are not in the wheel
        return
    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = case.thread_count, False
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic"):
        setattr(net.opt, f"use_{option}", False)
    net.opt.use_bf16_storage = case.precision == "bf16"
    converter = Path(find_spec("pnnx").origin).with_name("pnnx")
    with tempfile.TemporaryDirectory() as directory:
        network = TorchBaseline(case.generator, case.size)
        # The converter needs 20 GB for a ResNet at 1280x720. Only crops and pads depend on size.
        depends_on_size = any(network.input_pads) or any(network.output_crops)
        shape = [1, 3, *(case.size if depends_on_size else (256, 256))]
        export_baseline_onnx(network, shape, Path(directory, "model.onnx"))
        command = [converter, "model.onnx", "inputshape=[{},{},{},{}]".format(*shape), "fp16=0"]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
        net.load_param(f"{directory}/model.ncnn.param")
        net.load_model(f"{directory}/model.ncnn.bin")

    def translate(image: ImageArray) -> ImageArray:
        planes = to_planes(image[None])[0]
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(planes).clone())  # it crashes on borrowed memory
            result = extractor.extract("out0")[1]
            return from_planes(np.asarray(result)[None])[0]

    yield "pnnx", lambda batch: np.stack([translate(image) for image in batch])


def build_mnn_variants(case: BenchmarkCase) -> Variants:
    if case.precision != "fp32":
        return
    import _tools as mnn_tools  # the converter alone: the mnnconvert command also reports usage

    shape = [1, 3, *case.size]
    with tempfile.TemporaryDirectory() as directory:
        source, converted = Path(directory, "model.onnx"), f"{directory}/model.mnn"
        export_baseline_onnx(TorchBaseline(case.generator, case.size), shape, source)
        mnn_tools.mnnconvert(
            ["", "-f", "ONNX", "--modelFile", str(source), "--MNNModel", converted]
        )
        interpreter = MNN.Interpreter(converted)
    session = interpreter.createSession({"numThread": case.thread_count, "precision": "high"})
    inputs, outputs = interpreter.getSessionInput(session), interpreter.getSessionOutput(session)

    def wrap_array(planes: np.ndarray) -> MNN.Tensor:
        return MNN.Tensor(
            tuple(shape), MNN.Halide_Type_Float, planes, MNN.Tensor_DimensionType_Caffe
        )

    result = wrap_array(np.empty(shape, np.float32))

    def translate(image: ImageArray) -> ImageArray:
        inputs.copyFrom(wrap_array(to_planes(image[None])))
        interpreter.runSession(session)
        outputs.copyToHostTensor(result)
        return from_planes(result.getNumpyData())[0]

    yield "converted", lambda batch: np.stack([translate(image) for image in batch])


RUNTIMES = {
    "fused": build_fused_variants,
    "torch.compile": build_torch_compile_variants,
    "ncnn": build_ncnn_variants,
    "MNN": build_mnn_variants,
    "ONNX Runtime": build_onnx_runtime_variants,
    "OpenVINO": build_openvino_variants,
}
