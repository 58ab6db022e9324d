"""Names that users type and checkpoints store. A change here breaks scripts or saved runs."""

import hashlib

import pytest
import torch
import typer
from training_support import make_small_config

from i2i.cli import eval as eval_cli
from i2i.cli import train as train_cli
from i2i.train.methods import METHODS, make_config

COMMON = (
    "method preset seed arch width average optimiser momentum swap size min_zoom max_zoom flip "
    "poor_light batch validation judge minutes steps epochs decay_share mixed_precision "
    "kind license"
)
GENERATOR = (
    f"{COMMON} dropout skips norms additive mask init_std init init_direction "
    "input_channels output_channels"
)
CONVOLUTIONAL = f"{GENERATOR} critic_width"
DISCRIMINATOR = (
    f"{CONVOLUTIONAL} features stages pixel_head adversarial_weight generator_rate critic_rate"
)
AUTOENCODER = f"{COMMON} rate code beta cycle_weight cycle_start leak_share"
SETTING_NAMES = {
    "shared-d": f"{DISCRIMINATOR} condition terms both_ways l1_weight colour_weight content_weight "
    "background_weight hint_weight noise_weight pool_size pool_share stage_2_start "
    "foreground_focus scale_jitter",
    "style": f"{GENERATOR} features rate style_size style_weight content_weight "
    "variation_weight shift_weight shading_weight min_exposure",
    "paired": f"{DISCRIMINATOR} pixel_weight feature_weight",
    "tone": f"{COMMON} input_channels output_channels group_count rate "
    "layout_weight curvature_weight cross_weight rotation_weight",
    "one-gan": f"{CONVOLUTIONAL} critic rate adversarial_weight cycle_weight "
    "critic_gradient_weight generator_gradient_weight similarity_weight mask_weight "
    "adversarial_start",
    "cyclegan": f"{CONVOLUTIONAL} cycle_weight identity_weight generator_rate critic_rate "
    "pool_size",
    "distill": f"{DISCRIMINATOR} teacher teacher_direction teacher_range teacher_layout "
    "pixel_weight feature_weight hint_weight",
    "sequential-vae": f"{AUTOENCODER} strict cycle_prior",
    "interleaving-vae": f"{AUTOENCODER} strict cycle_prior",
    "aligned-vae": AUTOENCODER,
    "sinkhorn": f"{AUTOENCODER} strict epsilon",
}

# The method, its preset, its loss names, and the digest of its checkpoint layout in 0.3.0.
CHECKPOINT_LAYOUTS = [
    ("shared-d", "subject", "critic adversarial l1 content hint background", "c5cd12dd"),
    ("shared-d", "style", "critic adversarial l1 colour noise content", "9ed612c1"),
    ("shared-d", "paper", "critic adversarial l1", "94c5e956"),
    ("one-gan", "default", "critic critic_gradient gate adversarial cycle", "9bdf6407"),
    (
        "one-gan",
        "paper",
        "critic critic_gradient gate adversarial cycle similarity generator_gradient classifier",
        "d4ce488d",
    ),
    ("cyclegan", "paper", "adversarial cycle identity critic", "3e300983"),
    ("distill", "default", "pixel hint feature adversarial critic", "5f7e97fc"),
    ("sequential-vae", "default", "vae cycle", "a6b85967"),
    ("interleaving-vae", "paper", "vae cycle", "b7a0c4e2"),
    ("aligned-vae", "default", "cycle prior code_cycle", "87967e40"),
    ("sinkhorn", "default", "own cycle", "cc1ead6f"),
]


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        (
            train_cli,
            "--out -o --resume --method --preset --paired --swap --license "
            "--arch --width --size --steps --minutes --seed "
            "--features --teacher --init --config --set --device --workers --version",
        ),
        (
            eval_cli,
            "--beside --direction --paired "
            "--features --dino --sheet --range --layout --device --json "
            "--version",
        ),
    ],
    ids=["train", "eval"],
)
def test_command_options_are_unchanged(module, expected):
    parameters = typer.main.get_command(module.app).params
    actual = {name for parameter in parameters for name in parameter.opts if name.startswith("-")}
    assert actual - {"--install-completion", "--show-completion"} == set(expected.split())


@pytest.mark.parametrize("method", METHODS)
def test_setting_names_are_unchanged(method, features_path):
    actual = make_config(make_small_config({"method": method}, features_path)).model_dump()
    assert actual.keys() == set(SETTING_NAMES[method].split())


@pytest.mark.parametrize(("name", "preset", "loss_names", "expected"), CHECKPOINT_LAYOUTS)
def test_checkpoint_layout_is_unchanged(name, preset, loss_names, expected, features_path):
    """The layout is the state dict's keys and shapes, and each optimizer's parameters in order."""
    config = make_config(make_small_config({"method": name, "preset": preset}, features_path))
    method = METHODS[name](config)
    optimizers, keys = method.make_optimizers(), {w: key for key, w in method.named_parameters()}
    lines = sorted(f"{key} {list(tensor.shape)}" for key, tensor in method.state_dict().items())
    for optimizer_name, optimizer in optimizers.items():
        lines += [f"{optimizer_name} {keys[w]}" for w in optimizer.param_groups[0]["params"]]
    assert hashlib.sha256("\n".join(lines).encode()).hexdigest()[:8] == expected, lines
    a, b = torch.rand(2, config.crops_per_domain, 3, config.size, config.size)
    assert list(method.step(a, b, optimizers, 0.9)) == loss_names.split()
