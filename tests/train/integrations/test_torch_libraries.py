"""Lightning and Transformers on two ranks. Only the workers import them, since that is slow."""

import os
from pathlib import Path

import numpy as np
import pytest

from localray import data, train
from localray.train.torch import TorchTrainer
from tests.train.integrations.support import from_ray, needs, on_two_ranks

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
TOKENS = np.arange(17 * 4).reshape(17, 4) % 11  # One rank's shard has a row more than the other's.


def with_lightning():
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


def with_transformers(config):
    import torch
    import transformers

    module = from_ray("huggingface.transformers")
    rank = train.get_context().get_world_rank()
    rows = [{"input_ids": row, "labels": row[0] % 2} for row in torch.tensor(TOKENS)]

    def new_trainer(output, steps, training=rows, evaluation=rows, use_cpu=True):
        torch.manual_seed(0)
        shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        tiny = transformers.BertConfig(vocab_size=11, num_hidden_layers=1, **shape)
        arguments = transformers.TrainingArguments(
            os.path.join(config["directory"], output),
            max_steps=steps,
            per_device_train_batch_size=2,
            learning_rate=0.01,
            lr_scheduler_type="constant",
            **dict.fromkeys(("logging_steps", "eval_steps", "save_steps"), 3),
            eval_strategy="steps",
            save_total_limit=1,
            use_cpu=use_cpu,
            report_to="none",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            transformers.BertForSequenceClassification(tiny),
            arguments,
            train_dataset=training,
            eval_dataset=evaluation,
            callbacks=[module.RayTrainReportCallback()],
        )
        return module.prepare_trainer(trainer)

    def weights(trainer):
        return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()

    def resumed(trainer):
        with train.get_checkpoint().as_directory() as directory:
            name = module.RayTrainReportCallback.CHECKPOINT_NAME
            trainer.train(resume_from_checkpoint=os.path.join(directory, name))
        return trainer

    # Ranks with directories of their own stand for hosts that share no disk.
    new_trainer(f"own-{rank}", 3).train()
    interrupted = resumed(new_trainer("resumed", 6))
    (whole := new_trainer("whole", 6)).train()
    assert torch.allclose(weights(interrupted), weights(whole))

    shard = train.get_dataset_shard("train")
    batches = shard.iter_torch_batches(batch_size=2)
    new_trainer("shards", 3, batches, {"shard": batches, "list": rows}).train()
    trainer = resumed(new_trainer("more shards", 6, batches, batches))
    torch.distributed.broadcast(of_first_rank := weights(trainer).clone(), 0)
    assert weights(trainer).equal(of_first_rank)
    with pytest.raises(TypeError, match="iter_torch_batches"):
        trainer.get_eval_dataloader(shard)
    with pytest.raises(RuntimeError, match="Give the loader num_workers=0"):
        next(iter(torch.utils.data.DataLoader(module._Batches(batches), num_workers=1)))
    predictions = trainer.predict(batches).predictions
    expected = trainer.predict(rows).predictions
    assert np.allclose(np.sort(predictions, axis=0), np.sort(expected, axis=0), atol=1e-5)
    if not torch.cuda.is_available():
        with pytest.warns(UserWarning, match="sees 1 of the 2 workers.*use_cpu=True"):
            new_trainer("alone", 1, use_cpu=False)
    return predictions.shape


@needs("torch", "lightning", "transformers", "accelerate")
def test_each_library_trains_on_both_ranks_and_resumes(runtime, tmp_path):
    """The checks share a runtime and an environment, so that torch is imported once."""
    (scratch := tmp_path / "scratch").mkdir()
    env = {"env_vars": {**OFFLINE, "HF_HOME": str(tmp_path / "home"), "TMPDIR": str(scratch)}}
    check_lightning(tmp_path / "lightning", env, scratch)
    check_transformers(tmp_path / "transformers", env)


def check_lightning(tmp_path, env, scratch):
    result = TorchTrainer(with_lightning, **on_two_ranks(tmp_path, worker_runtime_env=env)).fit()

    # An epoch has two steps on each rank, and their mean gradients add up to half of 1 + 2 + 3 + 4.
    reported = [[m["epoch"], m["step"], m["weight"]] for _, m in result.best_checkpoints]
    assert reported == [[0, 2, -5], [1, 4, -10], [3, 8, -20]]
    assert result.return_value == 2 * 5
    assert os.listdir(result.checkpoint.path) == ["checkpoint.ckpt"]
    assert not list(scratch.glob("checkpoint_*"))


def check_transformers(tmp_path, env):
    rows = data.from_items([{"input_ids": row, "labels": row[0] % 2} for row in TOKENS])

    result = TorchTrainer(
        with_transformers,
        train_loop_config={"directory": str(tmp_path)},
        datasets={"train": rows},
        **on_two_ranks(tmp_path, worker_runtime_env=env),
    ).fit()

    checkpoints, metrics = zip(*result.best_checkpoints, strict=True)
    assert [each["step"] for each in metrics] == [3, 6, 3, 6, 3, 6]
    assert metrics[0]["eval_loss"] == pytest.approx(metrics[2]["eval_loss"])
    assert metrics[4]["eval_shard_loss"] == pytest.approx(metrics[4]["eval_list_loss"], abs=0.02)
    assert result.return_value == (len(TOKENS), 2)
    for checkpoint in checkpoints:
        found = {
            path.name
            for path in Path(checkpoint.path, "checkpoint").iterdir()
            if not path.is_symlink()
        }
        assert found >= {"model.safetensors", "optimizer.pt", "rng_state_0.pth", "rng_state_1.pth"}
