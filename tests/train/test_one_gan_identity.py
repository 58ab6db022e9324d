"""The 1-GAN's first phase, in which the generators learn the identity."""

import torch

from i2i.train.methods import METHODS, make_config


def test_one_gan_learns_identity_before_adversarial_start():
    torch.manual_seed(0)
    settings = {"width": 4, "critic_width": 4, "rate": 0.01, "adversarial_start": 0.5}
    method = METHODS["one-gan"](make_config({"method": "one-gan", **settings}))
    optimizers, (a, b) = method.make_optimizers(), torch.zeros(2, 1, 3, 24, 24)
    a, b = a + 0.2, b + 0.9  # the critic would pull the translation up from its initial 0.5
    for _ in range(20):
        losses = method.step(a, b, optimizers, 0.4)
    assert losses["gate"] == 1 and "adversarial" not in losses
    assert (method.a_to_b(a) - a).abs().mean() < 0.1
    assert method.phase_boundaries == (0.5,)
    losses = method.step(a, b, optimizers, 0.5)
    assert "adversarial" in losses and "identity" not in losses
