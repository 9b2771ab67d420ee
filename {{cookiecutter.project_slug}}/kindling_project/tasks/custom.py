"""Your own Dataset, nn.Module and loss, here for points on two spirals. Overwrite all of it.

Splits, several devices, resuming, exact metrics and predict.py come with the base class.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from ..engine import Preprocessor, UserError
from .base import Outputs, Task


class Points(Dataset):
    """Rows of x, y and, unless they are to be predicted, a class of 0 or 1.

    A `training` argument is filled in for you: augment only when it is true. The global random
    generators are seeded before each item, so draw from them freely.
    """

    def __init__(self, path: str, noise: float, training: bool = False) -> None:
        try:
            values = np.loadtxt(path, np.float32, delimiter=",", skiprows=1, ndmin=2)
        except (OSError, ValueError) as error:
            raise UserError(f"{path} must be a CSV file of x, y and label: {error}") from error
        table = torch.from_numpy(values)
        self.points = table[:, :2]
        self.noise = noise if training else 0.0
        # `targets` is optional. It gives stratified splits and data.sampler=balanced.
        self.targets = table[:, 2].long() if table.shape[1] > 2 else torch.zeros(len(table)).long()

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.points[index] + self.noise * torch.randn(2), self.targets[index]


class Perceptron(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Sequential(nn.Linear(2, width), nn.ReLU()),
            nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Dropout(dropout)),
            nn.Linear(width, 1),
        )

    def forward(self, points: Tensor) -> Tensor:
        return self.layers(points)[:, 0]


def hinge_loss(margins: Tensor, labels: Tensor) -> Tensor:
    """Returns a loss for each row."""
    return (1 - margins * (2 * labels - 1)).relu().square()


class Custom(Task):
    def step(self, batch: list[Tensor]) -> Outputs:
        points, labels = batch
        margins = self.model(points)
        losses = hinge_loss(margins, labels)
        return {"loss": losses.mean(), "losses": losses, "correct": (margins > 0) == labels}

    def score(self, outputs: Outputs) -> dict[str, Tensor]:
        return {"accuracy": outputs["correct"].float().mean()}

    def predict(self, batch: list[Tensor]) -> Outputs:
        margins = self.model(batch[0])
        return {"prediction": (margins > 0).long(), "score": margins.abs()}

    def example(
        self, preprocessor: Preprocessor | None, rows: int, length: int
    ) -> dict[str, Tensor]:
        """Makes up inputs of the model, which export.py traces to an ONNX graph."""
        return {"points": torch.randn(rows, 2)}
