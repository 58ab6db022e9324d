"""The papers' loss terms, against values computed from their formulas."""

import math

import pytest
import torch
from torch import nn

from i2i.model.layers import Layer
from i2i.network.generator import GeneratorOutput
from i2i.train.losses import HintLoss, compute_inverted_huber
from i2i.train.methods import METHODS, make_config, one_gan, shared_d
from i2i.train.optimizers import step_optimizer
from i2i.train.pool import ImagePool


def make_linear_critic(slope):
    """An image's score is `slope` times its mean."""
    critic = nn.Conv2d(3, 1, 1, bias=False)
    nn.init.constant_(critic.weight, slope / 3)
    return critic


def make_flat_batch(value, size=4):
    return torch.full((2, 3, size, size), value)


class OffsetGenerator(nn.Module):
    """Adds a constant to its input."""

    def __init__(self, offset):
        super().__init__()
        self.offset = nn.Parameter(torch.tensor(offset))

    def forward(self, x):
        return x + self.offset

    def run_layers(self, x, feature_layer_index=0):
        return GeneratorOutput(self(x), None, x)


def make_offset_method(name, **overrides):
    method = METHODS[name](make_config({"method": name, "width": 4, "size": 24, **overrides}))
    method.a_to_b = OffsetGenerator(0.25)
    method.b_to_a = method.b_to_a and OffsetGenerator(-0.125)
    return method


def run_first_step(method):
    a, b = make_flat_batch(0.25, 24), make_flat_batch(0.75, 24)
    losses = method.step(a, b, method.make_optimizers(), 0)
    return {name: loss.item() for name, loss in losses.items()}


def test_inverted_huber_is_linear_below_one_and_quadratic_above():
    assert compute_inverted_huber(torch.tensor([-0.5, 3.0])) == pytest.approx((0.5 + 9) / 2)


def test_hint_loss_is_cosine_distance_to_centered_target():
    hint = HintLoss([Layer(2, 3)], 1, 2)
    hint.adapter.load_state_dict({"weight": torch.eye(2)[..., None, None], "bias": torch.zeros(2)})
    feature_map, target = torch.tensor([[[1.0, 0], [0, 1]], [[8, 8], [2, 0]]]).view(2, 2, 2, 1, 1)
    assert hint(feature_map, target).item() == pytest.approx(1 - (3 / 5 - 4 / 5) / 2)


def test_pool_samples_only_latest_images():
    torch.manual_seed(0)
    pool = ImagePool(capacity=3, image_size=1, probability=0.5)
    pool.push(torch.arange(1.0, 6).view(5, 1, 1, 1).expand(5, 3, 1, 1))
    mixed, is_original = pool.mix_batch(torch.zeros(200, 3, 1, 1))
    assert set(mixed[~is_original].flatten().tolist()) == {3, 4, 5}
    assert not mixed[is_original].any() and 70 < is_original.sum() < 130


def test_pool_push_matches_sequential_ring_buffer():
    rng = torch.Generator().manual_seed(0)
    pool = ImagePool(capacity=5, image_size=1, probability=0.5)
    expected, pushed_count = [0.0] * 5, 0
    for batch_size in (1, 4, 5, 12, 3, 7):
        values, draws = torch.rand(2, batch_size, generator=rng)
        pool.push(values.view(-1, 1, 1, 1).expand(-1, 3, 1, 1), draws < 0.6)
        for value in values[draws < 0.6].tolist():
            expected[pushed_count % 5] = value
            pushed_count += 1
        assert (pool.pictures[:, 0, 0, 0].tolist(), pool.pushed) == (expected, pushed_count)


def test_shared_d_terms_give_translations_their_source_label():
    b_probabilities = [0.9, 0.8, 0.3, 0.2, 0.6, 0.45]
    logits = torch.tensor(b_probabilities).logit().view(6, 1, 1, 1)
    table = shared_d.compute_label_losses([logits, logits.expand(6, 1, 2, 3)], 6)[:, 0]
    b_star, a_star = table[4:]

    def sum_directions(term_count):
        a_loss = shared_d.compute_discriminator_loss(0, table[[2, 0]], b_star, term_count)
        return a_loss + shared_d.compute_discriminator_loss(1, table[[3, 1]], a_star, term_count)

    assert sum_directions(6) == pytest.approx(-math.log(0.9 * 0.8 * 0.7 * 0.8 * 0.4 * 0.45))
    # Four terms omit D(a|a') and D(b|b').
    assert sum_directions(4) == pytest.approx(-math.log(0.9 * 0.8 * 0.4 * 0.45))
    actual = shared_d.get_adversarial_loss(0, b_star) + shared_d.get_adversarial_loss(1, a_star)
    assert actual == pytest.approx(-math.log(0.6 * 0.55))


@pytest.mark.parametrize(
    ("preset", "progress", "expected_means"),
    [
        ("paper", 0.2, [0.2, 0.8]),
        ("paper", 0.7, [0.8, 0.2]),
        ("no-stage-1", 0, [0.8, 0.2]),
        ("no-stage-2", 0.99, [0.2, 0.8]),
    ],
)
def test_shared_d_exchanges_pools_in_stage_2(preset, progress, expected_means):
    settings = {"arch": "edge", "width": 4, "critic_width": 4, "size": 32, "batch": 1}
    method = METHODS["shared-d"](make_config({"preset": preset, **settings}))
    a, b = make_flat_batch(0.2, 32), make_flat_batch(0.8, 32)
    method.step(a, b, method.make_optimizers(), progress)
    # A new generator is close to the identity, so brightness identifies an image's source.
    actual = [float(pool.pictures[0].mean()) for pool in (method.pool_a, method.pool_b)]
    assert actual == pytest.approx(expected_means, abs=0.1)


def test_shared_d_l1_uses_signed_range():
    losses = run_first_step(make_offset_method("shared-d", features="none", batch=2))
    assert losses["l1"] == pytest.approx(0.5 + 0.25)


@pytest.mark.parametrize("bidirectional", [True, False])
@pytest.mark.parametrize("condition", ["direction", "picture", "none"])
def test_shared_d_routes_images_to_each_term(condition, bidirectional):
    """The head's logit is an image's value, plus a bias that identifies the direction."""
    output_count = 2 if bidirectional and condition != "none" else 1

    class FakeHead(nn.Module):
        def __init__(self):
            super().__init__()
            self.unused = nn.Parameter(torch.zeros(()))

        def forward(self, x):
            output_biases = torch.tensor([2.5, 7.5])[:output_count].view(-1, 1, 1)
            bias = 10 * x[:, 3:4] if condition == "picture" else output_biases
            return x[:, :1] + bias - 5 + 0 * self.unused

    def compute_bce(logit, label):
        return math.log(1 + math.exp(-logit if label else logit))

    settings = {"features": "none", "condition": condition, "batch": 1, "colour_weight": 1}
    method = make_offset_method("shared-d", both_ways=bidirectional, **settings)
    method.discriminator.heads[0] = FakeHead()
    directions = [(0, -2.5, 0.5), (1, -2.5 if condition == "none" else 2.5, 0.625)]
    expected_critic = expected_adversarial = 0
    for source, bias, fake_value in directions if bidirectional else directions[:1]:
        expected_critic += compute_bce(0.25 + bias, 0) + compute_bce(0.75 + bias, 1)
        expected_critic += compute_bce(fake_value + bias, source)
        expected_adversarial += compute_bce(fake_value + bias, 1 - source)
    actual = run_first_step(method)
    assert actual["critic"] == pytest.approx(expected_critic, 1e-4)
    assert actual["adversarial"] == pytest.approx(expected_adversarial, 1e-4)
    assert actual["colour"] == pytest.approx(0.75 if bidirectional else 0.5)


def test_noise_loss_measures_response_to_gaussian_noise():
    torch.manual_seed(0)
    x = torch.rand(4, 3, 64, 64)
    actual = shared_d.compute_noise_loss(lambda x: 5 * x, x, 5 * x)
    assert actual.item() == pytest.approx(2 * 5 * 3 / 255 * math.sqrt(2 / math.pi), 0.02)


def test_foreground_estimator_finds_domain_specific_features():
    """Channel 0 is active on A's foreground, 1 on B's, and 2 on the background of both."""
    torch.manual_seed(0)
    estimator = shared_d.ForegroundEstimator()
    optimizer = torch.optim.Adam(estimator.parameters(), 0.05)
    for _ in range(60):
        expected = torch.rand(8, 4, 4) < 0.3
        features = torch.zeros(8, 512, 4, 4)
        features[:4, 0], features[4:, 1], features[:, 2] = expected[:4], expected[4:], ~expected
        logits, loss = estimator(features[:, :256], features)
        step_optimizer(optimizer, loss)
    assert torch.equal(logits[:, 0] > 0, expected)


def test_one_gan_critic_and_gradient_terms_match_formulas():
    arguments = make_linear_critic(6.0), make_flat_batch(0.25), make_flat_batch(0.75)
    assert one_gan.compute_critic_loss(*arguments).item() == pytest.approx(6 * (0.25 - 0.75))
    norm = 6 / math.sqrt(3 * 4 * 4)
    assert one_gan.compute_critic_gradient_loss(*arguments).item() == pytest.approx(norm**6, 1e-5)
    assert one_gan.compute_generator_gradient_loss(*arguments).item() == pytest.approx(3 * 0.5**2)


def test_one_gan_generator_terms_match_formulas():
    method = make_offset_method("one-gan", rate=1e-9)
    method.critic = make_linear_critic(2.0)
    actual = run_first_step(method)
    assert (actual["adversarial"], actual["cycle"]) == pytest.approx((-2 * 0.5, 0.125))


def test_similarity_loss_penalizes_only_where_heat_map_is_low():
    x = make_flat_batch(0.0)
    x[..., :2] = 1
    heat_map, translation = one_gan.compute_heat_map(make_linear_critic(2.0), x), x.clone()
    translation[..., :2] = 0.5
    assert one_gan.compute_similarity_loss(heat_map, x, translation) == 0
    translation[..., 2:] = 0.5
    assert one_gan.compute_similarity_loss(heat_map, x, translation) == pytest.approx(0.25)


def test_classifier_loss_labels_a_as_1_and_b_as_0():
    a, b = make_flat_batch(1.0), make_flat_batch(0.25)
    actual = one_gan.compute_classifier_loss(make_linear_critic(2.0), a, b).item()
    assert actual == pytest.approx(math.log(1 + math.exp(-2)) + math.log(1 + math.exp(0.5)))


@pytest.mark.parametrize(("slope", "is_open"), [(1.0, True), (-1.0, False)])
def test_one_gan_updates_generators_only_if_real_scores_above_fake(slope, is_open):
    torch.manual_seed(0)
    method = METHODS["one-gan"](make_config({"method": "one-gan", "width": 4}))
    method.critic = make_linear_critic(slope)
    initial_bias = method.a_to_b.blocks[-1].bias.clone()
    losses = method.step(torch.rand(2, 3, 4, 4), make_flat_batch(1.0), method.make_optimizers(), 0)
    assert losses["gate"] == is_open
    assert torch.equal(initial_bias, method.a_to_b.blocks[-1].bias) != is_open


def test_cyclegan_terms_match_formulas():
    method = make_offset_method("cyclegan", identity_weight=5)
    method.critic_a, method.critic_b = make_linear_critic(3.0), make_linear_critic(1.5)
    expected = {
        "adversarial": (1.5 * 0.5 - 1) ** 2 + (3 * 0.625 - 1) ** 2,
        "cycle": 2 * 0.25,  # each cycle is off by 0.125, which is 0.25 in [-1, 1]
        "identity": 0.5 + 0.25,
        "critic": (0.25**2 + 1.875**2) / 2 + (0.125**2 + 0.75**2) / 2,
    }
    assert run_first_step(method) == pytest.approx(expected)
