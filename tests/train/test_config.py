import pytest
from settings_reference import (
    REFERENCE_PATH,
    REGENERATE_COMMAND,
    generate_reference,
    get_description,
)

from i2i.errors import TrainingError
from i2i.train.methods import METHODS, make_config


def test_settings_reference_is_up_to_date():
    is_current = REFERENCE_PATH.read_text("utf-8") == generate_reference()
    assert is_current, f"docs/settings.md is out of date; run `{REGENERATE_COMMAND}`"


@pytest.mark.parametrize("method", METHODS)
def test_config_describes_every_field(method):
    config_type = METHODS[method].config_type
    assert [f for f in config_type.model_fields if not get_description(config_type, f)] == []


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"method": "pix2pix"}, "no method 'pix2pix'"),
        ({"method": ["one-gan"]}, "no method"),
        ({"preset": "best"}, "no preset 'best'"),
        ({"arch": "vit"}, "arch=vit"),
        ({"arch": "unet", "width": 300}, "width=300.*channels"),
        ({"dropout": True}, "dropout=True does not apply to arch=edge; use --arch resnet or unet"),
        ({"method": "distill"}, "--teacher"),
        ({"method": "sinkhorn", "size": 512}, "size=512"),
        ({"steps": 0}, "steps=0"),
        ({"minutes": "nan"}, "minutes=nan"),
        ({"batch": 0}, "batch=0"),
        ({"cycle_weight": 1}, "shared-d has only .* optimiser,"),
        ({"batch_size": 1}, "batch_size=1; shared-d has only"),  # a field's name is not an alias
        ({"condition": "picture"}, "add --features none"),
        ({"features": "none", "hint_weight": 1}, "hint_weight=1.0 conflicts"),
        ({"background_weight": 1, "stages": 3}, "needs stages=4"),
        ({"pool_share": 0.5, "both_ways": False}, "set both_ways=true"),
    ],
)
def test_make_config_names_invalid_setting(overrides, expected):
    with pytest.raises(TrainingError, match=expected) as error_info:
        make_config(overrides)
    assert "; " in str(error_info.value)


@pytest.mark.parametrize(
    "overrides",
    [{"method": "shared-d"}, {"method": "cyclegan"}, {"method": "distill", "teacher": "vangogh"}],
    ids=lambda overrides: overrides["method"],
)
def test_loss_weights_follow_settings_of_same_name(overrides):
    names = [name for name in make_config(overrides).model_dump() if name.endswith("_weight")]
    expected = {name: float(value) for value, name in enumerate(names, 2)}
    weights = make_config(overrides | expected).loss_weights
    assert {name: weights[name.removesuffix("_weight")] for name in names} == expected
