"""Training on the device: each step is one ordinary graph, in planned memory."""

from moorage.training._optimisers import SGD, Adam
from moorage.training._trainer import Trainer

__all__ = ["SGD", "Adam", "Trainer"]
