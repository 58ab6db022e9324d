"""Starting a run from the generators of an existing model: `--init`."""

from collections.abc import Mapping
from typing import Any, cast

from i2i.errors import TrainingError
from i2i.formats.loading import load_generator
from i2i.model.layers import Generator
from i2i.network.checkpoint import build_ema_generator
from i2i.network.generator import GeneratorNetwork, build_generator_network
from i2i.train.config import ConvolutionalConfig
from i2i.train.methods import make_config

_ARCHITECTURE_SETTINGS = ("arch", "width", "dropout", "skips", "norms", "additive", "mask")


def load_initial_generators(config: ConvolutionalConfig) -> dict[str, GeneratorNetwork]:
    """Return the networks of `config.init`, by the direction that each has in the new run."""
    loaded = load_generator(config.init, config.init_direction)
    if not isinstance(loaded.generator, Generator):
        raise TrainingError(f"{config.init} is an autoencoder", "give another --init")
    # An ONNX file holds only the deployed form. That is RGB, so it also suits color data.
    channels = (loaded.info.input_channels, loaded.info.output_channels)
    is_compatible = channels in ((3, 3), (config.input_channels, config.output_channels))
    if not (loaded.checkpoint and is_compatible):
        return {"a2b": build_generator_network(loaded.generator)}
    return {
        direction: cast(GeneratorNetwork, build_ema_generator(loaded.checkpoint, name))
        for direction, name in (
            ("a2b", config.init_direction),
            ("b2a", config.init_direction[::-1]),
        )
        if name in loaded.checkpoint["generators"]
    }


def check_architecture_is_default(overrides: Mapping[str, Any]) -> None:
    """Settings that equal the preset's pass, so that a run's recipe.toml can repeat that run."""
    others = {name: overrides[name] for name in overrides if name not in _ARCHITECTURE_SETTINGS}
    actual, expected = make_config(overrides).model_dump(), make_config(others).model_dump()
    if names := [name for name in _ARCHITECTURE_SETTINGS if actual[name] != expected[name]]:
        raise TrainingError(
            f"--init takes the architecture from its model, so {', '.join(names)} cannot change",
            "omit one or the other",
        )
