"""A classifier over an image and a text, each read by its own pretrained encoder."""

from pathlib import Path

import torch
from torch import Tensor, nn

from .image import ImageClassifier
from .text import TextClassifier


class FusionClassifier(nn.Module):
    """Classifies from a text's features, an image's features, and their elementwise product.

    Each encoder gets a new head that gives `width` features. The product lets the classifier relate
    the text to the image. `name` is the text encoder, and `image_name` is the image encoder.
    """

    def __init__(
        self,
        outputs: int,
        name: Path,
        image_name: Path,
        pretrained: bool = True,
        width: int = 256,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.text = TextClassifier(name, width, pretrained)
        self.image = ImageClassifier(width, image_name, pretrained)
        self.head = nn.Sequential(
            nn.Linear(3 * width, 2 * width),
            nn.GELU(),
            nn.Dropout(dropout),
            nn.Linear(2 * width, outputs),
        )
        # These are the parameters that the pretrained files did not have.
        self.new_parameters = {f"head.{name}" for name, _ in self.head.named_parameters()}
        self.new_parameters |= {f"text.{name}" for name in self.text.new_parameters}
        self.new_parameters |= {f"image.{name}" for name in self.image.new_parameters}
        self.learning_rate = min(self.text.learning_rate, self.image.learning_rate)

    def forward(self, texts: dict[str, Tensor], images: Tensor) -> Tensor:
        return self.fuse(self.text(texts), self.image(images))

    def fuse(self, text: Tensor, image: Tensor) -> Tensor:
        """Turns the two encoders' features, each [rows, width], into logits."""
        text = nn.functional.layer_norm(text, text.shape[1:])
        image = nn.functional.layer_norm(image, image.shape[1:])
        return self.head(torch.cat([text, image, text * image], dim=1))
