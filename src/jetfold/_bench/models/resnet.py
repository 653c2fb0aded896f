"""Residual networks: resnet18, fcn_resnet, and the trunk that detr shares with them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jetfold._bench.models.model import Model, of_parameters

RESNET50_DEPTHS = (3, 4, 6, 3)


def _normalised_conv(
    inputs: int, outputs: int, kernel: int, stride: int = 1, dilation: int = 1
) -> list[nn.Module]:
    padding = dilation * (kernel // 2)
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return [conv, nn.BatchNorm2d(outputs, track_running_stats=False)]


class _Block(nn.Module):
    def __init__(
        self, inputs: int, width: int, stride: int, dilation: int, bottleneck: bool
    ) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            self.branch = nn.Sequential(
                *_normalised_conv(inputs, width, 1),
                nn.ReLU(inplace=True),
                *_normalised_conv(width, width, 3, stride, dilation),
                nn.ReLU(inplace=True),
                *_normalised_conv(width, self.outputs, 1),
            )
        else:
            self.branch = nn.Sequential(
                *_normalised_conv(inputs, width, 3, stride),
                nn.ReLU(inplace=True),
                *_normalised_conv(width, width, 3),
            )
        self.shortcut = nn.Sequential()
        if stride != 1 or inputs != self.outputs:
            self.shortcut.extend(_normalised_conv(inputs, self.outputs, 1, stride))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.branch(x)
        y += self.shortcut(x)
        return y.relu_()


def trunk(
    depths: Sequence[int], width: int, bottleneck: bool, dilate: bool = False
) -> tuple[nn.Sequential, int]:
    """A ResNet without its classifier, and the number of channels that it puts out.

    With `dilate`, the last two stages keep their resolution and dilate instead.
    """
    layers = nn.Sequential(
        *_normalised_conv(3, width, 7, stride=2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    )
    channels, dilation = width, 1
    for stage, depth in enumerate(depths):
        dilated = dilate and stage >= 2
        for index in range(depth):
            stride = 2 if index == 0 and stage > 0 and not dilated else 1
            block = _Block(channels, width << stage, stride, dilation, bottleneck)
            layers.append(block)
            channels = block.outputs
            if index == 0 and dilated:
                dilation *= 2
    return layers, channels


def resnet18(shape: Sequence[int], width: int = 64, depths: Sequence[int] = (2, 2, 2, 2)) -> Model:
    features, channels = trunk(depths, width, bottleneck=False)
    network = nn.Sequential(
        features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)
    )
    images, labels = torch.rand(shape), torch.randint(10, shape[:1])
    return of_parameters(network, lambda: F.cross_entropy(network(images), labels))


class _Segmenter(nn.Module):
    def __init__(self, width: int, depths: Sequence[int], classes: int) -> None:
        super().__init__()
        self.features, channels = trunk(depths, width, bottleneck=True, dilate=True)
        self.head = nn.Sequential(
            nn.Conv2d(channels, channels // 4, 3, padding=1, bias=False),
            nn.BatchNorm2d(channels // 4, track_running_stats=False),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Conv2d(channels // 4, classes, 1),
        )

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        coarse = self.head(self.features(images))
        return {"out": F.interpolate(coarse, images.shape[2:], mode="bilinear")}


def fcn_resnet(
    shape: Sequence[int], width: int = 64, depths: Sequence[int] = RESNET50_DEPTHS
) -> Model:
    classes = 21
    network = _Segmenter(width, depths, classes).eval()
    images, target = torch.rand(shape), torch.rand(shape[0], classes, *shape[2:])
    return of_parameters(network, lambda: F.mse_loss(network(images)["out"], target))
