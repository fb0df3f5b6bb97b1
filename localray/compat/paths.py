"""Ray's private modules, which exist only under the alias.

Each row names the module that supplies one. Parent packages that localray lacks are made up.
"""

PRIVATE_PATHS = {
    "ray._common.network_utils": "localray.compat.network_utils",
    "ray._common.test_utils": "localray.compat.common_test_utils",
    "ray._private.internal_api": "localray.compat.internal_api",
    "ray._private.dict": "localray.tune.utils.dicts",
    "ray._private.ray_constants": "localray.compat.ray_constants",
    "ray._private.ray_logging.logging_config": "localray.client.logging_config",
    "ray._private.runtime_env.context": "localray.compat.plugins",
    "ray._private.runtime_env.plugin": "localray.compat.plugins",
    "ray._private.services": "localray.compat.services",
    "ray._private.state": "localray.compat.private_state",
    "ray._private.state_api_test_utils": "localray.compat.state_api_test_utils",
    "ray._private.test_utils": "localray.compat.private_test_utils",
    "ray._private.worker": "localray.compat.private_worker",
    "ray._raylet": "localray.compat.raylet",
    "ray._private.object_ref_generator": "localray.compat.raylet",
    "ray.air.execution": "localray.compat.tune.execution",
    "ray.dashboard.modules.job.common": "localray.compat.job_modules",
    "ray.dashboard.modules.job.pydantic_models": "localray.compat.job_modules",
    "ray.dashboard.modules.job.sdk": "localray.compat.job_modules",
    "ray.data._internal.datasource.parquet_datasource": "localray.compat.data_internals",
    "ray.data._internal.delegating_block_builder": "localray.compat.data_internals",
    "ray.data._internal.execution.interfaces": "localray.compat.data_interfaces",
    "ray.ray_constants": "localray.compat.ray_constants",
    "ray.state": "localray.compat.private_state",
    "ray.train._internal.session": "localray.compat.tune.session",
    "ray.train._internal.storage": "localray.compat.tune.storage",
    "ray.tune.execution.tune_controller": "localray.compat.tune.controller",
    "ray.tune.impl.placeholder": "localray.compat.tune.placeholder",
    "ray.tune.utils.mock_trainable": "localray.compat.tune.mock_trainable",
    "ray.util.client": "localray.compat.ray_client",
}
