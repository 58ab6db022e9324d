"""Mutate model files and load them, under a memory cap. Anything but ModelError is a failure.

python tests/helpers/fuzz_models.py SEED ITERATIONS FILE...
"""

import io
import json
import random
import resource
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import numpy as np
import onnx

from i2i import ModelError
from i2i.formats.checkpoint import fold_checkpoint, is_i2i_checkpoint, validate_checkpoint
from i2i.formats.importers import import_generator
from i2i.formats.loading import load_model
from i2i.formats.locating import is_checkpoint
from i2i.formats.onnx_file import compute_digest
from i2i.formats.torch_archive import read_torch_archive
from i2i.model.layers import get_min_image_size

MEMORY_CAP_BYTES = 2**30
BOUNDARY_BYTES = [b"\xff" * 4, b"\xff\xff\xff\x7f", bytes(4), b"\x01", b"\xff" * 8, b"\x80"]
JSON_VALUES = [None, True, -1, 0, 1, 2, 9, 2048, 2**63, 1.5, float("nan"), "", "a\nb", [], {}, [[]]]
ARRAYS = [np.ones(shape, np.float32) for shape in [(), (0,), (3,), (2, 2), (0, 3, 7, 7), (1,) * 4]]


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        # Headers, pickles and metadata are at the two ends; weights fill the middle.
        distance = rng.randrange(min(len(data), rng.choice([300, 5000, len(data)])))
        offset, source = rng.choice([distance, len(data) - 1 - distance]), rng.randrange(len(data))
        patch = rng.choice(
            [rng.randbytes(1), rng.choice(BOUNDARY_BYTES), data[source : source + 9]]
        )
        data[offset : offset + rng.choice([len(patch)] * 4 + [0, 12])] = patch
    return bytes(data)


def mutate_zip_member(data, rng):
    """The checksums are recomputed, so that the mutation reaches the member's parser."""
    output = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(output, "w") as target:
        for name in source.namelist():
            member, is_parsed = source.read(name), name.endswith((".pkl", ".json"))
            target.writestr(name, mutate_bytes(member, rng) if is_parsed else member)
    return output.getvalue()


def mutate_tree(value, rng, replacements):
    """Return a copy with one node replaced or deleted."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.05:
        return rng.choice(replacements)
    copy = value.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[key] = mutate_tree(copy[key], rng, replacements)
    if rng.random() < 0.1:
        del copy[key]
    return copy


def mutate_layer_records(data, rng):
    """The digest is recomputed, so that the records reach their parser."""
    proto = onnx.load_model_from_string(data)
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    records = json.dumps(mutate_tree(json.loads(metadata["i2i.layers"]), rng, JSON_VALUES))
    signed = {"i2i.layers": records, "i2i.sha256": compute_digest(proto, records)}
    onnx.helper.set_model_props(proto, metadata | signed)
    return proto.SerializeToString()


def load_mutated_contents(path, rng):
    contents = mutate_tree(read_torch_archive(path), rng, JSON_VALUES + 3 * ARRAYS)
    if is_i2i_checkpoint(contents):
        fold_checkpoint(validate_checkpoint(path, contents), "a2b")
    else:
        import_generator("fuzz", contents, [rng.choice(["eval", "train"])])


def load_mutant(path, mutant_path, rng):
    if is_checkpoint(path) and rng.random() < 0.4:
        load_mutated_contents(path, rng)
        return
    data, mutators = path.read_bytes(), [mutate_bytes]
    if zipfile.is_zipfile(path):
        mutators.append(mutate_zip_member)
    elif b"i2i.layers" in data:
        mutators.append(mutate_layer_records)
    mutant_path.write_bytes(rng.choice(mutators)(data, rng))
    selector = ":eval" if path.suffix == ".pth" else ""
    get_min_image_size(load_model(f"{mutant_path}{selector}", "0..1").layers)


def main(seed, iteration_count, paths):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))
    warnings.simplefilter("error")  # a warning would be a second line for the user
    warnings.simplefilter("ignore", DeprecationWarning)  # hidden by default
    rejected_count = 0
    with tempfile.TemporaryDirectory() as directory:
        for iteration in range(iteration_count):
            path, rng = paths[iteration % len(paths)], random.Random(f"{seed}:{iteration}")
            try:
                load_mutant(path, Path(directory, path.name), rng)
            except ModelError as error:
                message = str(error)
                assert "\n" not in message and "MemoryError" not in message, (iteration, message)
                rejected_count += 1
            except Exception as error:
                error.add_note(f"seed {seed}, iteration {iteration}, {path}")
                raise
    print(rejected_count)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), [Path(argument) for argument in sys.argv[3:]])
