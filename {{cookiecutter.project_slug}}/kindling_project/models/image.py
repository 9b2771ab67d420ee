"""Image classifiers. They take normalised images [rows, 3, height, width], and give logits."""

from pathlib import Path

from torch import Tensor, nn

from ..engine import hub, vision


class ImageClassifier(nn.Module):
    """A pretrained timm or transformers model with a new head. `options` go to its library."""

    def __init__(
        self, outputs: int, name: Path, pretrained: bool = True, **options: object
    ) -> None:
        super().__init__()
        loaded = vision.load_classifier(name, pretrained, options, outputs)
        self.network, self.new_parameters, self.pretrained_labels = loaded
        # This is `optimizer.lr=auto`. A network with BatchNorm wants a large rate, at which a
        # transformer would forget what it knew.
        has_batchnorm = any(isinstance(layer, nn.BatchNorm2d) for layer in self.modules())
        if has_batchnorm or not pretrained:
            self.learning_rate = 5e-4
        else:
            self.learning_rate = hub.fine_tuning_rate(self) / 5

    def forward(self, images: Tensor) -> Tensor:
        output = self.network(images)
        return output if isinstance(output, Tensor) else output.logits


class SmallConvNet(nn.Sequential):
    """Learns small images from scratch. It avoids BatchNorm, which depends on the devices."""

    def __init__(self, outputs: int, width: int = 32, dropout: float = 0.2) -> None:
        def block(inputs: int, channels: int) -> nn.Module:
            convolution = nn.Conv2d(inputs, channels, 3, padding=1)
            return nn.Sequential(convolution, nn.GroupNorm(8, channels), nn.ReLU())

        super().__init__(
            block(3, width),
            block(width, 2 * width),
            nn.MaxPool2d(2),
            block(2 * width, 2 * width),
            vision.GridPool(4),
            nn.Flatten(),
            nn.Dropout(dropout),
            nn.Linear(32 * width, outputs),
        )
