"""The keys that Tune adds to results or looks for in them, and the files of a trial."""

DONE = "done"
SHOULD_CHECKPOINT = "should_checkpoint"
DEFAULT_METRIC = "_metric"  # The key of a number that a trainable returns or reports by itself.
CONFIG_PREFIX = "config"

TRIAL_ID = "trial_id"
EXPERIMENT_TAG = "experiment_tag"
HOSTNAME = "hostname"
NODE_IP = "node_ip"
PID = "pid"

TRAINING_ITERATION = "training_iteration"
TIMESTAMP = "timestamp"
TIME_THIS_ITER_S = "time_this_iter_s"
TIME_TOTAL_S = "time_total_s"

# Trainables report these by convention.
MEAN_ACCURACY = "mean_accuracy"
MEAN_LOSS = "mean_loss"
EPISODE_REWARD_MEAN = "episode_reward_mean"
EPISODES_THIS_ITER = "episodes_this_iter"
EPISODES_TOTAL = "episodes_total"
TIMESTEPS_THIS_ITER = "timesteps_this_iter"
TIMESTEPS_TOTAL = "timesteps_total"

RESULT_DUPLICATE = "__duplicate__"
DEFAULT_RESULT_KEYS = (TRAINING_ITERATION, TIME_TOTAL_S, MEAN_ACCURACY, MEAN_LOSS)
DEFAULT_EXPERIMENT_INFO_KEYS = ("trainable_name", EXPERIMENT_TAG, TRIAL_ID)
DEBUG_METRICS = (TRIAL_ID, "experiment_id", "date", TIMESTAMP, PID, HOSTNAME, NODE_IP, "config")
AUTO_RESULT_KEYS = (
    *(TRAINING_ITERATION, TIME_TOTAL_S, TIME_THIS_ITER_S, EPISODES_TOTAL, TIMESTEPS_TOTAL),
    *(NODE_IP, HOSTNAME, PID, TIMESTAMP, "date", "config", "checkpoint_dir_name"),
    *("time_since_restore", "timesteps_since_restore", "iterations_since_restore"),
)

EXPR_PARAM_FILE = "params.json"
EXPR_PARAM_PICKLE_FILE = "params.pkl"
EXPR_PROGRESS_FILE = "progress.csv"
EXPR_RESULT_FILE = "result.json"
EXPR_ERROR_FILE = "error.txt"
EXPR_ERROR_PICKLE_FILE = "error.pkl"
