import math

import pytest
import torch
from torch import nn

from i2i.train.methods import make_config
from i2i.train.optimizers import make_optimizer, revert_unless, step_optimizer


@pytest.mark.parametrize("name", ["adam", "muon", "rmsprop", "adadelta"])
def test_reverted_optimizer_steps_equal_skipped_steps(name):
    def train_weights(skip):
        torch.manual_seed(0)
        network = nn.Conv2d(20, 20, 1)
        optimizer = make_optimizer(make_config({"optimiser": name}), 0.1, network)
        for gate in (0.0, 1.0, 0.0, 0.0, 1.0):
            loss = network(torch.randn(1, 20, 2, 2)).square().sum()
            if gate or not skip:
                with revert_unless(torch.tensor(gate), optimizer):
                    step_optimizer(optimizer, loss)
        return network.state_dict()

    torch.testing.assert_close(train_weights(skip=False), train_weights(skip=True), rtol=0, atol=0)


def test_adadelta_applies_nesterov_momentum():
    weight = nn.Parameter(torch.tensor([1.0], dtype=torch.float64))
    config = make_config({"optimiser": "adadelta"})
    optimizer = make_optimizer(config, 1, nn.ParameterList([weight]))
    expected, mean_square, delta_square, velocity = 1.0, 0.0, 0.0, 0.0
    for gradient in (0.5, -2.0, 1.0):
        weight.grad = torch.full_like(weight, gradient)
        optimizer.step()
        mean_square = 0.9 * mean_square + 0.1 * gradient**2
        delta = -gradient * math.sqrt((delta_square + 1e-6) / (mean_square + 1e-6))
        delta_square, velocity = 0.9 * delta_square + 0.1 * delta**2, 0.9 * velocity + delta
        expected += delta + 0.9 * velocity
    assert weight.item() == pytest.approx(expected, abs=1e-12)


def test_rmsprop_matches_torch():
    actual, expected = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))
    optimizers = (
        make_optimizer(make_config({"optimiser": "rmsprop"}), 0.01, nn.ParameterList([actual])),
        torch.optim.RMSprop([expected], 0.01),
    )
    for weight, optimizer in zip((actual, expected), optimizers, strict=True):
        for scale in (3, -1, 0.1):
            step_optimizer(optimizer, scale * weight.cumsum(0).square().sum())
    torch.testing.assert_close(actual, expected)


def test_muon_equalizes_singular_values_of_update():
    torch.manual_seed(0)
    conv = nn.Conv2d(24, 32, 3).to(memory_format=torch.channels_last)
    u, _, vt = torch.linalg.svd(torch.randn(32, 24 * 9), full_matrices=False)
    conv.weight.grad = (u * torch.logspace(-1, 1, 32) @ vt).view_as(conv.weight)
    conv.bias.grad = torch.ones(32)
    initial_kernel, initial_bias = conv.weight.clone(), conv.bias.clone()
    make_optimizer(make_config({}), 0.01, conv).step()
    update = (initial_kernel - conv.weight).flatten(1) / (0.004 * math.sqrt(24 * 9))
    singular_values = (u.T @ update @ vt.T).diag()
    assert singular_values.min() > 0.6 and singular_values.max() < 1.25
    bias_update = (initial_bias - conv.bias).tolist()
    assert bias_update == pytest.approx([0.01] * 32, 1e-3)  # Adam's first step


def test_step_optimizer_backpropagates_through_other_networks_without_updating_them():
    generator_weight = nn.Parameter(torch.tensor(0.25))
    critic_weight = nn.Parameter(torch.tensor(2.0))
    step_optimizer(torch.optim.SGD([generator_weight], 0.1), -critic_weight * generator_weight)
    assert generator_weight.item() == pytest.approx(0.25 + 0.1 * 2)
    assert critic_weight.grad is None and critic_weight == 2
