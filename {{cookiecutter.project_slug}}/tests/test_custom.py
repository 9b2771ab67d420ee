import torch

from kindling_project.tasks.custom import Points, hinge_loss

from .harness import ROOT, train


def test_hinge_loss():
    losses = hinge_loss(torch.tensor([2.0, 0.5, 1.0]), torch.tensor([1, 1, 0]))
    assert losses.tolist() == [0, 0.25, 4]


def test_only_training_adds_noise():
    plain, noisy = (Points(ROOT / "samples/spirals.csv", 0.1, mode) for mode in (False, True))
    assert torch.equal(plain[0][0], plain[0][0])
    assert not torch.equal(noisy[0][0], plain[0][0])


def test_the_spirals_are_learnt(tmp_path):
    assert train(tmp_path, "custom", "run")["test/accuracy"] > 0.9
