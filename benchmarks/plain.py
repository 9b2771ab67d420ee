"""A perceptron in plain Lightning, with nothing logged: plain.py WIDTH BATCH EPOCHS DEVICES"""

import sys
from typing import Any

import common  # noqa: F401  (it puts the project on the path)
import lightning
import torch
from clock import Clock

from kindling_project.tasks.custom import Perceptron, Points, hinge_loss


class Plain(lightning.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.model = Perceptron(width, 0.0)

    def training_step(self, batch: Any) -> torch.Tensor:
        return hinge_loss(self.model(batch[0]), batch[1]).mean()

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), 1e-3)


if __name__ == "__main__":
    width, batch, epochs, devices = map(int, sys.argv[1:])
    torch.set_num_threads(torch.get_num_threads() // devices)
    rows = Points("points.csv", 0.02, True)
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing"), False)
    trainer = lightning.Trainer(max_epochs=epochs, devices=devices, callbacks=[Clock()], **quiet)
    trainer.fit(Plain(width), torch.utils.data.DataLoader(rows, batch // devices, shuffle=True))
