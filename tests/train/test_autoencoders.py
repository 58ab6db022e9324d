"""The GAN-free models' losses, against their equations. E and D are the encoders and decoders."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Normal, kl_divergence

from i2i.network.checkpoint import load_checkpoint
from i2i.train.methods import METHODS, make_config, sinkhorn, vae
from i2i.train.methods.base import A, B

ENCODERS, DECODERS = {"encoder_a", "encoder_b"}, {"decoder_a", "decoder_b"}


def make_method(name, **overrides):
    torch.manual_seed(0)
    settings = {"method": name, "width": 2, "size": 24, "cycle_weight": 1, **overrides}
    return METHODS[name](make_config(settings))


@pytest.fixture
def x():
    return torch.rand(3, 3, 24, 24, generator=torch.Generator().manual_seed(0))


def get_mean(posterior):
    return posterior.chunk(2, 1)[0]


@pytest.fixture
def disable_sampling(monkeypatch):
    monkeypatch.setattr(vae, "sample_latents", get_mean)


def compute_kl(posterior):
    mean, log_variance = posterior.double().chunk(2, 1)
    return kl_divergence(Normal(mean, (log_variance / 2).exp()), Normal(0, 1)).sum(1).mean()


def compute_error(x, reconstruction):
    return (x - reconstruction).abs().sum() / len(x)


def assert_losses(method, x, progress, expected):
    actual = {name: loss.item() for name, loss in method.compute_losses(x, A, B, progress).items()}
    assert actual == pytest.approx({name: loss.item() for name, loss in expected.items()}, 1e-5)


def test_sampled_latents_have_posterior_mean_and_variance():
    torch.manual_seed(0)
    latents = vae.sample_latents(torch.tensor([[3.0, np.log(0.25)]]).expand(20_000, 2))
    assert (latents.mean().item(), latents.var().item()) == pytest.approx((3, 0.25), 0.03)


@pytest.mark.usefixtures("disable_sampling")
@pytest.mark.parametrize(
    ("name", "first", "second"), [("sequential-vae", B, A), ("interleaving-vae", A, B)]
)
def test_cycle_vae_losses_match_equations(name, first, second, x):
    method = make_method(name, beta=2, cycle_prior=True)
    E, D = method.encoders, method.decoders
    t = D[B](get_mean(E[first](x)))
    cycle_kl = compute_kl(E[first](x)) + compute_kl(E[second](t))
    expected = {
        "vae": compute_error(x, D[A](get_mean(E[A](x)))) + 2 * compute_kl(E[A](x)),
        "cycle": compute_error(x, D[A](get_mean(E[second](t)))) + 2 * cycle_kl,
    }
    assert_losses(method, x, 0.9, expected)
    assert torch.equal(method.get_generators()["a2b"](x), t)


@pytest.mark.usefixtures("disable_sampling")
def test_interleaving_vae_default_omits_prior_from_cycle(x):
    method = make_method("interleaving-vae", cycle_weight=0.5)
    generators = method.get_generators()
    expected = 0.5 * compute_error(x, generators["b2a"](generators["a2b"](x)))
    actual = method.compute_losses(x, A, B, 0.9)["cycle"]
    assert actual.item() == pytest.approx(expected.item(), 1e-5)


@pytest.mark.parametrize(
    ("preset", "progress", "recovers"),
    [("default", 0.1, True), ("default", 0.3, False), ("paper", 0.9, True)],
)
def test_saturated_decoder_recovers_only_while_clamp_leaks(preset, progress, recovers, x):
    method = make_method("sequential-vae", preset=preset)
    bias = method.decoder_a.body[-1].bias
    bias.data.fill_(3)
    method.step(x, x, method.make_optimizers(), progress)
    assert (bias < 3).all() == recovers


def test_released_checkpoint_keeps_its_original_defaults():
    checkpoint = load_checkpoint(Path(__file__).parents[1] / "formats/2-coded/ckpt.pt")
    config = make_config(checkpoint["recipe"])
    assert (config.arch, config.leak_fraction) == ("compact", 1)


@pytest.mark.usefixtures("disable_sampling")
def test_aligned_vae_losses_match_equations(x):
    method = make_method("aligned-vae", beta=1)
    E, D, map_forward, map_back = method.encoders, method.decoders, method.a_to_b, method.b_to_a
    z = E[A](x)
    assert_losses(method, x, 0.4, {"vae": compute_error(x, D[A](get_mean(z))) + compute_kl(z)})
    t = D[B](get_mean(map_forward(z)))
    expected = {
        "cycle": compute_error(x, D[A](get_mean(map_back(E[B](t))))),
        "prior": compute_kl(map_forward(z)),
        "code_cycle": (z - map_back(map_forward(z))).square().sum() / len(x),
    }
    assert_losses(method, x, 0.9, expected)
    assert torch.equal(method.get_generators()["a2b"](x), t)


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("sequential-vae", {}, ENCODERS),
        ("interleaving-vae", {}, DECODERS),
        ("sequential-vae", {"strict": False}, ENCODERS | DECODERS),
        ("interleaving-vae", {"strict": False}, ENCODERS | DECODERS),
        ("sinkhorn", {}, {"encoder"}),
        ("sinkhorn", {"preset": "paper"}, {"encoder", *DECODERS}),
        ("aligned-vae", {}, {"a_to_b", "b_to_a"}),
    ],
)
def test_cycle_loss_updates_only_unfrozen_networks(name, overrides, expected, x):
    """With beta=0, gradients reach the cycle's first network only through the frozen ones."""
    method = make_method(name, beta=0, **overrides)
    initial = {key: weight.clone() for key, weight in method.named_parameters()}
    method.compute_losses(x.requires_grad_(), A, B, 0.9)["cycle"].backward()
    method.make_optimizers()["all"].step()
    updated = (key for key, weight in method.named_parameters() if not weight.equal(initial[key]))
    assert {key.split(".")[0] for key in updated} == expected


def compute_transport_cost(first, second, epsilon=0.1):
    """The entropic transport cost under 1 - cosine, by Sinkhorn's iteration to convergence."""
    cost = 1 - first.double().numpy() @ second.double().numpy().T
    kernel, v = np.exp(-cost / epsilon) / cost.size, np.ones(len(second))
    for _ in range(2000):
        u = 1 / len(first) / (kernel @ v)
        v = 1 / len(second) / (kernel.T @ u)
    plan = u[:, None] * kernel * v
    return (plan * (cost + epsilon * np.log(plan * cost.size))).sum()


@pytest.mark.parametrize("offset", [0, 1])
def test_sinkhorn_divergence_matches_reference_iteration(offset):
    torch.manual_seed(0)
    r, z = F.normalize(torch.randn(32, 100) + offset), F.normalize(torch.randn(32, 100))
    self_costs = compute_transport_cost(r, r) + compute_transport_cost(z, z)
    expected = 2 * compute_transport_cost(r, z) - self_costs
    assert sinkhorn.compute_sinkhorn_divergence(r, z, 0.1).item() == pytest.approx(expected, 0.01)


def test_sinkhorn_losses_match_equations(x, monkeypatch):
    monkeypatch.setattr(sinkhorn, "compute_sinkhorn_divergence", lambda latents, *_: latents[0, 0])
    method = make_method("sinkhorn", beta=50)
    E, D = method.encoder, method.decoders
    t = D[B](E(x))
    expected = {
        "own": compute_error(x, D[A](E(x))) + 50 * E(x)[0, 0],
        "cycle": compute_error(x, D[A](E(t))) + 50 * (E(x)[0, 0] + E(t)[0, 0]),
    }
    assert_losses(method, x, 0.9, expected)
