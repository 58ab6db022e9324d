"""A subject model at its training scale and at full size, and a style at each stroke size.

Usage: python benchmarks/working_size.py
"""

from common import print_header, print_row, read_sample_image
from timing import compare_cpu_latency

from i2i import Translator
from i2i.bundled import DEFAULT_MODEL
from i2i.formats.loading import load_model
from i2i.runtime.scaling import Scaling

SIZES = ((640, 480), (1280, 720), (1920, 1080))
ROUND_COUNT = 5


def main() -> None:
    subject = load_model("horse2zebra")
    assert subject.info.kind == "subject"
    resample = Scaling(subject.info).wrap_engine(lambda batch: batch)
    translators = {
        "`horse2zebra`, `--scale full`": Translator(subject, scale="full"),
        "`horse2zebra`": Translator(subject),
        "Of which resampling": lambda image: resample(image[None]),
        f"`{DEFAULT_MODEL}`": Translator(),
        f"`{DEFAULT_MODEL}`, `--stroke-size 2`": Translator(stroke_size=2),
    }
    columns = [
        compare_cpu_latency(translators, read_sample_image(0, size), ROUND_COUNT) for size in SIZES
    ]
    print_header("Median ms", *("{}x{}".format(*size) for size in SIZES))
    for name in translators:
        print_row(name, *(f"{column[name]:.1f}" for column in columns))


if __name__ == "__main__":
    main()
