"""Training configurations that are fast and need no download."""

import torch

from i2i.train.methods import METHODS

SMALL_SETTINGS = {"width": 4, "critic_width": 4, "size": 32, "batch": 2}
CONFIGURATIONS = [
    *({"method": name, "preset": preset} for name in METHODS for preset in METHODS[name].presets),
    {"method": "shared-d", "arch": "unet", "dropout": True, "size": 64, "optimiser": "rmsprop"},
    {"method": "shared-d", "width": 20, "condition": "none", "init_std": 0.02},  # wide for Muon
    {"method": "one-gan", "skips": True, "mask": True},
]


def get_configuration_id(config):
    return "-".join(map(str, config.values()))


def write_random_vgg(path):
    """The convolutions of VGG-16 up to relu4_1, with torchvision's keys."""
    if not path.exists():
        rng, state, in_channels = torch.Generator().manual_seed(0), {}, 3
        for index, channels in {
            0: 64,
            2: 64,
            5: 128,
            7: 128,
            10: 256,
            12: 256,
            14: 256,
            17: 512,
        }.items():
            weight = torch.randn(channels, in_channels, 3, 3, generator=rng)
            state[f"features.{index}.weight"] = weight * (2 / weight[0].numel()) ** 0.5
            state[f"features.{index}.bias"], in_channels = torch.zeros(channels), channels
        torch.save(state, path)
    return path


def make_small_config(config, features_path):
    method = METHODS[config["method"]]
    defaults = {**SMALL_SETTINGS, "teacher": "vangogh", "style_size": 32}
    if config["method"] == "style":
        defaults["features"] = str(write_random_vgg(features_path.with_name("vgg16.pth")))
    elif method.presets[config.get("preset", "default")].get("features") != "none":
        defaults["features"] = str(features_path)
    names = method.config_type.list_setting_names()
    return {name: value for name, value in defaults.items() if name in names} | config
