"""A small convolutional net at batch 1."""

import torch
from torch import nn

import smallops


def network():
    return nn.Sequential(
        *(nn.Conv2d(1, 10, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(10, 20, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(320, 50), nn.ReLU(), nn.Linear(50, 10)),
    ).eval()


if __name__ == "__main__":
    net, image = network(), torch.rand(1, 1, 28, 28)
    fused = smallops.fuse(net)
    with torch.no_grad():
        torch.testing.assert_close(fused(image), net(image))
        print(smallops.explain(fused, image))
