"""Lightning on two ranks. It is slow to import, so only the workers of one gang do that."""

import os

import pytest

from localray import train
from tests.train.integrations.support import from_ray, needs, on_two_ranks


def function():
    import lightning
    import torch

    module = from_ray("lightning")
    seen = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch):
            seen.extend(batch.tolist())
            return (self.weight * batch).sum()

        def validation_step(self, batch):
            self.log("weight", self.weight.sum(), batch_size=1, sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    def new_trainer(**options):
        quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        usual = {"strategy": module.RayDDPStrategy(), "plugins": [module.RayLightningEnvironment()]}
        options = {"devices": "auto", "accelerator": "cpu", **usual, **options}
        return module.prepare_trainer(lightning.Trainer(**dict.fromkeys(quiet, False), **options))

    def fit(epochs, path=None, **options):
        rows = torch.utils.data.DataLoader(torch.tensor([1.0, 2.0, 3.0, 4.0]))
        callback = module.RayTrainReportCallback(**options)
        new_trainer(max_epochs=epochs, callbacks=[callback]).fit(
            Model(), rows, rows, ckpt_path=path
        )

    with pytest.raises(RuntimeError, match="strategy=RayDDPStrategy"):
        new_trainer(strategy="ddp")
    with pytest.raises(RuntimeError, match=r"plugins=\[RayLightningEnvironment"):
        new_trainer(plugins=[])
    with pytest.raises(ValueError, match="checkpoint_frequency"):
        module.RayTrainReportCallback(checkpoint_frequency=0)
    sharded = module.RayFSDPStrategy()
    assert (sharded.root_device.type, sharded.distributed_sampler_kwargs["num_replicas"]) == (
        "cpu",
        2,
    )

    fit(2)
    with train.get_checkpoint().as_directory() as directory:
        path = os.path.join(directory, module.RayTrainReportCallback.CHECKPOINT_NAME)
        fit(
            5, path, checkpoint_frequency=2, checkpoint_upload_mode=train.CheckpointUploadMode.ASYNC
        )
    return len(seen)


@needs("torch", "lightning")
def test_lightning_trains_on_both_ranks_and_resumes(runtime, tmp_path):
    from localray.train.torch import TorchTrainer

    (scratch := tmp_path / "scratch").mkdir()
    options = on_two_ranks(tmp_path, worker_runtime_env={"env_vars": {"TMPDIR": str(scratch)}})

    result = TorchTrainer(function, **options).fit()

    # An epoch has two steps on each rank, and their mean gradients add up to half of 1 + 2 + 3 + 4.
    reported = [[m["epoch"], m["step"], m["weight"]] for _, m in result.best_checkpoints]
    assert reported == [[0, 2, -5], [1, 4, -10], [3, 8, -20]]
    assert result.return_value == 2 * 5
    assert os.listdir(result.checkpoint.path) == ["checkpoint.ckpt"]
    assert not list(scratch.glob("checkpoint_*"))
