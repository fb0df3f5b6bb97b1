"""Modules of Ray's, and the names that each shares with a package above it.

Made by compatibility/survey.py. Do not edit. `lazy.py` serves those that localray has.
"""

HOMES = {
    "actor": "ActorClassID Language ObjectRef ObjectRefGenerator method",
    "air.config": "CheckpointConfig FailureConfig RunConfig ScalingConfig",
    "air.execution.resources.request": "AcquiredResources ResourceRequest",
    "air.result": "Result",
    "autoscaler.sdk.sdk": (
        "bootstrap_config configure_logging create_or_update_cluster fillout_defaults "
        "get_docker_host_mount_location get_head_node_ip get_worker_node_ips "
        "register_callback_handler request_resources rsync run_on_cluster teardown_cluster"
    ),
    "dag.class_node": "ClassMethodNode ClassNode",
    "dag.collective_node": "CollectiveOutputNode",
    "dag.context": "DAGContext",
    "dag.dag_node": "DAGNode",
    "dag.dag_operation_future": "DAGOperationFuture GPUFuture",
    "dag.function_node": "FunctionNode",
    "dag.input_node": "DAGInputData InputAttributeNode InputNode",
    "dag.output_node": "MultiOutputNode",
    "dag.vis_utils": "plot",
    "data._internal.compute": "ActorPoolStrategy TaskPoolStrategy",
    "data._internal.datasource.clickhouse_datasink": "ClickHouseTableSettings SinkMode",
    "data._internal.datasource.kafka_datasource": "KafkaAuthConfig",
    "data._internal.execution.interfaces.execution_options": "ExecutionOptions ExecutionResources",
    "data._internal.logical.operators.n_ary_operator": "MixStoppingCondition",
    "data._internal.random_config": "RandomSeedConfig",
    "data._internal.savemode": "SaveMode",
    "data._internal.stats_summary_actor": "list_stats_summaries",
    "data.block": "DataContext",
    "data.catalog": (
        "Catalog CatalogAccessMode DatabricksUnityCatalog GravitinoCatalog ReaderFormat "
        "ResolvedSource"
    ),
    "data.context": "DataContext DatasetContext",
    "data.dataset": "Dataset Schema",
    "data.datasource": (
        "BlockBasedFileDatasink Datasink Datasource FileShuffleConfig ReadTask RowBasedFileDatasink"
        " SaveMode"
    ),
    "data.datasource.datasink": "Datasink DummyOutputDatasink WriteResult",
    "data.datasource.datasource": "Datasource RandomIntRowDatasource ReadTask Reader",
    "data.datasource.file_based_datasource": "FileBasedDatasource FileShuffleConfig",
    "data.datasource.file_datasink": "BlockBasedFileDatasink RowBasedFileDatasink",
    "data.datasource.file_meta_provider": (
        "BaseFileMetadataProvider DefaultFileMetadataProvider FileMetadataProvider"
    ),
    "data.datasource.filename_provider": "FilenameProvider",
    "data.datasource.partitioning": (
        "PartitionStyle Partitioning PathPartitionFilter PathPartitionParser"
    ),
    "data.grouped_data": "Dataset",
    "data.iterator": "DataIterator DatasetIterator",
    "data.preprocessor": "Preprocessor",
    "data.preprocessors.chain": "Chain",
    "data.preprocessors.concatenator": "Concatenator",
    "data.preprocessors.discretizer": "CustomKBinsDiscretizer UniformKBinsDiscretizer",
    "data.preprocessors.encoder": (
        "Categorizer LabelEncoder MultiHotEncoder OneHotEncoder OrdinalEncoder"
    ),
    "data.preprocessors.hasher": "FeatureHasher",
    "data.preprocessors.imputer": "SimpleImputer",
    "data.preprocessors.normalizer": "Normalizer",
    "data.preprocessors.scaler": "MaxAbsScaler MinMaxScaler RobustScaler StandardScaler",
    "data.preprocessors.tokenizer": "Tokenizer",
    "data.preprocessors.torch": "TorchVisionPreprocessor",
    "data.preprocessors.transformer": "PowerTransformer",
    "data.preprocessors.vectorizer": "CountVectorizer HashingVectorizer",
    "data.read_api": (
        "from_arrow from_arrow_refs from_blocks from_daft from_dask from_huggingface from_items "
        "from_mars from_modin from_numpy from_numpy_refs from_pandas from_pandas_refs from_spark "
        "from_tf from_torch range range_tensor read_audio read_avro read_binary_files "
        "read_clickhouse read_csv read_datasource read_delta read_delta_sharing_tables read_hive "
        "read_hudi read_iceberg read_images read_json read_kafka read_lance read_lerobot read_mcap "
        "read_mongo read_numpy read_orc read_parquet read_snowflake read_sql read_text "
        "read_tfrecords read_unity_catalog read_videos read_webdataset read_zarr"
    ),
    "data.stats": "DatasetSummary",
    "exceptions": "ActorID TaskID WorkerID",
    "experimental.dynamic_resources": "set_resource",
    "experimental.locations": "get_local_object_locations get_object_locations",
    "experimental.rdt.rdt_manager": (
        "RDTManager set_target_device_for_ref set_target_for_ref wait_tensor_freed"
    ),
    "experimental.rdt.tensor_transport_manager": (
        "CommunicatorMetadata TensorTransportManager TensorTransportMetadata"
    ),
    "experimental.rdt.util": (
        "deregister_nixl_memory register_nixl_memory register_nixl_memory_pool "
        "register_tensor_transport set_nixl_cuda_stream"
    ),
    "job_config": "LoggingConfig",
    "remote_function": "Language ObjectRefGenerator",
    "runtime_context": "TaskID",
    "runtime_env.runtime_env": "RuntimeEnv RuntimeEnvConfig",
    "train._checkpoint": "Checkpoint",
    "train._internal.data_config": "DataConfig",
    "train._internal.syncer": "SyncConfig",
    "train.backend": "BackendConfig",
    "train.collective.collectives": "barrier broadcast_from_rank_zero",
    "train.torch.config": "TorchConfig",
    "train.torch.torch_checkpoint": "TorchCheckpoint",
    "train.v2.api.callback": "UserCallback",
    "train.v2.api.config": "CheckpointConfig FailureConfig LoggingConfig RunConfig ScalingConfig",
    "train.v2.api.context": "TrainContext",
    "train.v2.api.exceptions": "ControllerError PreemptionError WorkerGroupError",
    "train.v2.api.preemption": "PreemptionInfo",
    "train.v2.api.report_config": "CheckpointUploadMode",
    "train.v2.api.reported_checkpoint": "ReportedCheckpoint",
    "train.v2.api.result": "Result",
    "train.v2.api.train_fn_utils": (
        "annotate get_all_reported_checkpoints get_checkpoint get_context get_dataset_shard "
        "get_preemption_info report"
    ),
    "train.v2.api.validation_config": "ValidationConfig ValidationFn ValidationTaskConfig",
    "tune.analysis": "ExperimentAnalysis",
    "tune.analysis.experiment_analysis": "ExperimentAnalysis",
    "tune.callback": "Callback",
    "tune.context": "TuneContext get_context",
    "tune.error": "TuneError",
    "tune.execution.placement_groups": "PlacementGroupFactory",
    "tune.experiment": "Experiment",
    "tune.experiment.experiment": "Experiment _convert_to_experiment_list",
    "tune.experiment.trial": "Trial",
    "tune.impl.config": "CheckpointConfig FailureConfig RunConfig",
    "tune.logger.csv": "CSVLoggerCallback",
    "tune.logger.json": "JsonLoggerCallback",
    "tune.logger.logger": "LoggerCallback pretty_print",
    "tune.logger.tensorboardx": "TBXLoggerCallback",
    "tune.progress_reporter": "CLIReporter JupyterNotebookReporter ProgressReporter",
    "tune.registry": "register_env register_trainable",
    "tune.result_grid": "ResultGrid",
    "tune.schedulers": "create_scheduler",
    "tune.schedulers.async_hyperband": "ASHAScheduler AsyncHyperBandScheduler",
    "tune.schedulers.hb_bohb": "HyperBandForBOHB",
    "tune.schedulers.hyperband": "HyperBandScheduler",
    "tune.schedulers.median_stopping_rule": "MedianStoppingRule",
    "tune.schedulers.pbt": "PopulationBasedTraining PopulationBasedTrainingReplay",
    "tune.schedulers.resource_changing_scheduler": "ResourceChangingScheduler",
    "tune.schedulers.trial_scheduler": "FIFOScheduler TrialScheduler",
    "tune.search": "create_searcher grid_search",
    "tune.search.basic_variant": "BasicVariantGenerator",
    "tune.search.bayesopt.bayesopt_search": "BayesOptSearch",
    "tune.search.concurrency_limiter": "ConcurrencyLimiter",
    "tune.search.hyperopt.hyperopt_search": "HyperOptSearch",
    "tune.search.nevergrad.nevergrad_search": "NevergradSearch",
    "tune.search.optuna.optuna_search": "OptunaSearch",
    "tune.search.repeater": "Repeater TRIAL_INDEX",
    "tune.search.sample": (
        "choice lograndint loguniform qlograndint qloguniform qrandint qrandn quniform randint "
        "randn sample_from uniform"
    ),
    "tune.search.search_algorithm": "SearchAlgorithm",
    "tune.search.search_generator": "SearchGenerator",
    "tune.search.searcher": "Searcher",
    "tune.search.variant_generator": "grid_search",
    "tune.stopper": "Stopper",
    "tune.stopper.experiment_plateau": "ExperimentPlateauStopper",
    "tune.stopper.function_stopper": "FunctionStopper",
    "tune.stopper.maximum_iteration": "MaximumIterationStopper",
    "tune.stopper.noop": "NoopStopper",
    "tune.stopper.stopper": "CombinedStopper Stopper",
    "tune.stopper.timeout": "TimeoutStopper",
    "tune.stopper.trial_plateau": "TrialPlateauStopper",
    "tune.syncer": "SyncConfig",
    "tune.trainable": "Trainable with_parameters",
    "tune.trainable.function_trainable": "FunctionTrainable wrap_function",
    "tune.trainable.trainable": "Trainable",
    "tune.trainable.trainable_fn_utils": "get_checkpoint report",
    "tune.trainable.util": "with_parameters with_resources",
    "tune.tune": "run run_experiments",
    "tune.tune_config": "ResumeConfig TuneConfig",
    "tune.tuner": "Tuner",
    "tune.utils.util": (
        "UtilMonitor _detect_config_single date_str deep_update diagnose_serialization flatten_dict"
        " merge_dicts unflatten_dict unflattened_lookup validate_save_restore wait_for_gpu "
        "warn_if_slow"
    ),
    "util.actor_pool": "ActorPool",
    "util.check_serialize": "inspect_serializability",
    "util.client_connect": "connect disconnect",
    "util.dask.callbacks": (
        "ProgressBarCallback RayDaskCallback local_ray_callbacks unpack_ray_callbacks"
    ),
    "util.dask.optimizations": "dataframe_optimize",
    "util.dask.scheduler": "disable_dask_on_ray enable_dask_on_ray ray_dask_get ray_dask_get_sync",
    "util.debug": "disable_log_once_globally enable_periodic_logging log_once",
    "util.helpers": "as_completed map_unordered",
    "util.multiprocessing.pool": "Pool",
    "util.placement_group": (
        "PlacementGroupID get_current_placement_group get_placement_group placement_group "
        "placement_group_table remove_placement_group"
    ),
    "util.scheduling_strategies": "NodeID",
    "util.serialization": "deregister_serializer register_serializer",
    "util.state.api": (
        "StateApiClient get_actor get_job get_log get_node get_objects get_placement_group get_task"
        " get_worker list_actors list_cluster_events list_jobs list_logs list_nodes list_objects "
        "list_placement_groups list_runtime_envs list_tasks list_workers summarize_actors "
        "summarize_objects summarize_tasks"
    ),
}
