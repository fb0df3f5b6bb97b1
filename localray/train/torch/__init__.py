"""Distributed training with PyTorch. The driver need not import torch."""

from localray.train.devices import get_device, get_devices
from localray.train.torch.config import TorchConfig
from localray.train.torch.torch_trainer import TorchTrainer
from localray.train.torch.train_loop_utils import (
    enable_reproducibility,
    prepare_data_loader,
    prepare_model,
)

__all__ = [
    "TorchConfig",
    "TorchTrainer",
    "enable_reproducibility",
    "get_device",
    "get_devices",
    "prepare_data_loader",
    "prepare_model",
]
