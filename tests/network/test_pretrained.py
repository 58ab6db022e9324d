import torch
from support import make_random_resnet

from i2i.network.pretrained import load_resnet


def test_resnet_features_match_unfolded_resnet(features_path):
    images = torch.rand(2, 3, 64, 48, generator=torch.Generator().manual_seed(0))
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    expected = make_random_resnet()((images - mean) / std)
    actual = load_resnet(str(features_path))(images)[-1]
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)
