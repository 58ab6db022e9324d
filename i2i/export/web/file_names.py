"""The generated files of a site. The scripts in page/ fetch them by these names."""

MANIFEST, ONNX_MODEL = "i2i.json", "model.onnx"
MODULE, RELAXED_MODULE = "kernels.wasm", "kernels-relaxed.wasm"  # a browser fetches one of them
PROGRAM, WEIGHTS = "program.json", "weights.bin"
STREAMED_PLANS = "streamed.json"  # large, and fetched only for large images

GENERATED_FILES = (MANIFEST, ONNX_MODEL, MODULE, RELAXED_MODULE, PROGRAM, WEIGHTS, STREAMED_PLANS)
