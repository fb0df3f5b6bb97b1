"""Which tests run on both engines, and which of those are expected to fail on Ray."""

MODULES = [
    "worker/test_actor_concurrency.py",
    "client/test_actor_lifetime.py",
    "client/test_actor_restarts.py",
    "client/test_actors.py",
    "client/test_cancel.py",
    "client/test_errors.py",
    "client/test_get_wait.py",
    "client/test_objects.py",
    "client/test_retries.py",
    "driver/test_runtime_context.py",
    "shipping/test_runtime_env.py",
    "shipping/test_env_like_ray.py",
    "client/test_serialization.py",
    "client/test_tasks.py",
    "cluster/test_placement.py",
    "tune/test_run.py",
    "tune/test_like_ray.py",
    "tune/test_utils.py",
    "tune/test_search_interface.py",
    "tune/test_scheduler_interface.py",
    "tune/test_search_in_experiments.py",
    "calls/test_like_ray.py",
    "worker/test_ordinary_classes.py",
    "client/test_observable.py",
    "cluster/test_constraints.py",
    "util/test_like_ray.py",
    "train/test_like_ray.py",
    "data/test_like_ray.py",
    "serve/test_like_ray.py",  # After Tune's, since Ray Serve makes locks picklable for good.
    "jobs/test_like_ray.py",
]

# The first cell of a row in docs/reference/differences.md, and the tests that show it. A name
# without parameters stands for all of them.
DIFFERENCES = {
    "A finished object whose creator dies": [
        "test_a_finished_object_outlives_the_worker_that_made_it",
    ],
    "A ref pickled with plain `pickle`": ["test_a_ref_pickled_by_the_user_stays_alive[pickle]"],
    "A handle from before `shutdown()`": [
        "test_refs_and_handles_of_an_earlier_runtime_are_refused",
    ],
    "`cancel` of a task that sleeps or waits in a system call": [
        "test_a_running_task_is_interrupted_and_its_worker_lives[reading]",
        "test_a_running_task_is_interrupted_and_its_worker_lives[sleeping]",
    ],
    "`cancel` of a task that is importing a module": [
        "test_a_worker_that_is_interrupted_in_an_import_is_replaced",
    ],
    "`exit_actor()` in an asyncio task, or in `__ray_shutdown__`": [
        "test_a_background_task_that_exits_unwinds_before_the_hooks_run",
        "test_a_shutdown_hook_that_exits_does_not_skip_the_other_hooks[plain]",
        "test_a_shutdown_hook_that_exits_does_not_skip_the_other_hooks[threaded]",
    ],
    "An actor's title in `ps`": ["test_an_actors_title_is_its_class"],
    "`cancel` under a driver that ignores SIGINT": [
        "test_cancel_works_under_a_driver_that_ignores_sigint",
    ],
    "`cancel` of a queued call of a busy actor": ["test_a_cancelled_queued_call_never_runs[sync]"],
    "A call that is made after a recursive `cancel`": [
        "test_a_later_call_does_not_overtake_the_cancel_of_a_chain",
    ],
    "A call that waits for its argument, in a concurrency group of several threads": [
        "test_a_call_can_overtake_in_a_group_with_several_threads",
    ],
    "The CPU of a finished task whose caller is suspended": [
        "test_a_task_whose_reply_dies_with_its_worker_has_had_its_attempt",
    ],
    "Retried actor calls after a restart": [
        "test_retried_calls_keep_their_order_and_finished_ones_are_not_repeated",
    ],
    "A call that is retried while its actor restarts": [
        "test_crashes_and_exceptions_draw_on_the_same_retries",
    ],
    "A restart after the refs given to the constructor were dropped": [
        "test_a_restart_gets_constructor_arguments_that_the_caller_dropped",
    ],
    "The threads of `max_concurrency`": ["test_a_huge_max_concurrency_starts_few_threads[sync]"],
    "The death of an idle worker": ["test_the_death_of_an_idle_worker_costs_no_task_a_retry"],
    "An exception with an unusual constructor or unpicklable parts": [
        "test_an_error_is_rebuilt_without_its_constructor",
        "test_an_error_that_holds_a_lock_keeps_its_class_and_text",
        "test_an_http_error_is_rebuilt",
    ],
    "An exception whose message cannot be encoded": [
        "test_an_error_with_a_broken_or_unencodable_message_arrives",
    ],
    "`errno` and `filename` of a task's `OSError`": [
        "test_errors_of_the_standard_library_keep_their_fields",
    ],
    "`pickle.dumps` of the error that `get` raised": ["test_a_task_error_survives_pickling"],
    "The error for a value that cannot be pickled": [
        "test_a_hidden_lock_is_refused_at_once_with_its_path",
    ],
    "A task in whose environment no worker can start": [
        "test_an_environment_whose_workers_cannot_start_fails_the_task",
    ],
    "An unknown `scheduling_strategy` string": [
        "test_a_malformed_placement_is_refused[<lambda>-ValueError-SPREAD]",
    ],
    "`accelerator_type` on a node that has it only as a label": [
        "test_accelerator_type_chooses_among_gpu_nodes",
    ],
    "`object_store_memory` in `available_resources()`": [
        "test_a_task_runs_where_most_of_its_input_is",
    ],
    "An error under `Pool.imap`": ["test_a_pool_hands_over_the_functions_own_error"],
    "`training_iteration` of a class after `tune.run(restore=)`": [
        "test_trials_can_start_from_another_experiments_checkpoint",
    ],
}
