"""Reports the progress of a Lightning trainer to Tune."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from localray.core.text import suggestion
from localray.training.reporting import MetricNames, Reporter, import_lightning

__all__ = ["TuneCallback", "TuneReportCallback", "TuneReportCheckpointCallback"]


if TYPE_CHECKING:
    _Callback = object
else:
    _Callback = import_lightning().Callback

# To define the last two would tell Lightning that the callback has state to save.
_HOOKS = [
    name.removeprefix("on_")
    for name in dir(_Callback)
    if name.startswith("on_") and name not in ("on_load_checkpoint", "on_save_checkpoint")
]


class TuneCallback(_Callback):
    """Calls `_handle(trainer, pl_module)` at the hooks in `on`, named without their "on_"."""

    def __init__(self, on: str | list[str] = "validation_end") -> None:
        self._on = [on] if isinstance(on, str) else list(on)
        for hook in self._on:
            if hook not in _HOOKS:
                raise ValueError(f"Invalid hook selected: {hook!r}. {suggestion(hook, _HOOKS)}")

    def _handle(self, trainer: Any, pl_module: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define _handle().")


def _hook(name: str) -> Callable[..., None]:
    def hook(self: TuneCallback, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        if name in self._on:
            self._handle(trainer, pl_module)

    return hook


for _name in _HOOKS:
    setattr(TuneCallback, f"on_{_name}", _hook(_name))


class TuneReportCheckpointCallback(Reporter, TuneCallback):
    """Reports what the module has logged, with the trainer's checkpoint as `filename`.

    It does so at each hook in `on`, such as "train_epoch_end", except during the sanity check.
    `metrics` lists the names to report, or maps new names to them.
    """

    def __init__(
        self,
        metrics: MetricNames = None,
        filename: str = "checkpoint",
        save_checkpoints: bool = True,
        on: str | list[str] = "validation_end",
    ) -> None:
        Reporter.__init__(self, metrics, filename)
        TuneCallback.__init__(self, on)
        self._save_checkpoints = save_checkpoints

    def _on_missing(self, message: str) -> None:
        warnings.warn(message, stacklevel=1)  # It may be logged at a later hook.

    def _handle(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        metrics = {name: v.item() for name, v in self._selected(trainer.callback_metrics).items()}
        if metrics and self._save_checkpoints:
            self._report_with_model(metrics, trainer.save_checkpoint)
        elif metrics:
            self._report(metrics)


class TuneReportCallback(TuneReportCheckpointCallback):
    """An older name for `TuneReportCheckpointCallback` with `save_checkpoints=False`."""

    def __init__(self, metrics: MetricNames = None, on: str | list[str] = "validation_end") -> None:
        super().__init__(metrics, save_checkpoints=False, on=on)
