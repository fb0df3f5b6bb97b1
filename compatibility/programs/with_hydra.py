"""Hydra's launcher runs each job of a sweep in a task."""

import os
import sys
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig


@hydra.main(version_base=None)
def job(config):
    output = Path(HydraConfig.get().runtime.output_dir, "result")
    output.write_text(f"{config.number**2} {os.getpid()}")


sys.argv[1:] = [
    "--multirun",
    "hydra/launcher=ray",
    "+hydra.launcher.ray.init.num_cpus=2",
    "+hydra.launcher.ray.init.include_dashboard=false",
    "+number=1,2,3",
]
job()
results = [path.read_text().split() for path in Path("multirun").rglob("result")]
assert sorted(int(square) for square, _ in results) == [1, 4, 9]
assert all(int(pid) != os.getpid() for _, pid in results)
