"""Tune a neural network that reads handwritten digits, with Optuna and ASHA.

Optuna proposes each trial from the results so far, and ASHA stops the trials that fall behind, so
that most of the epochs go to the promising ones. It needs scikit-learn and optuna.

    python examples/tune_digits.py [--trials 40] [--storage ~/ray_results]
"""

import argparse

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from localray import tune
from localray.tune.schedulers import ASHAScheduler
from localray.tune.search.optuna import OptunaSearch

EPOCHS = 27

SPACE = {
    "learning_rate_init": tune.loguniform(1e-4, 1e-1),
    "alpha": tune.loguniform(1e-6, 1),
    "hidden_layer_sizes": tune.qrandint(16, 128, 16),
    "activation": tune.choice(["relu", "tanh", "logistic"]),
}


def train(config, data):
    images, held_out_images, digits, held_out_digits = data
    model = MLPClassifier(**config, random_state=0)
    for _ in range(EPOCHS):
        model.partial_fit(images, digits, classes=range(10))
        tune.report({"accuracy": model.score(held_out_images, held_out_digits)})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--storage", help="default: ~/ray_results")
    options = parser.parse_args()

    images, digits = load_digits(return_X_y=True)
    data = train_test_split(images / 16, digits, stratify=digits, random_state=0)
    results = tune.Tuner(
        tune.with_parameters(train, data=data),
        param_space=SPACE,
        tune_config=tune.TuneConfig(
            metric="accuracy",
            mode="max",
            num_samples=options.trials,
            search_alg=OptunaSearch(seed=0),
            scheduler=ASHAScheduler(max_t=EPOCHS, grace_period=3, reduction_factor=3),
        ),
        run_config=tune.RunConfig(storage_path=options.storage),
    ).fit()

    best = results.get_best_result()
    epochs = sum(result.metrics["training_iteration"] for result in results)
    print(f"\nBest validation accuracy: {best.metrics['accuracy']:.1%} with {best.config}")
    print(f"Trained {epochs} epochs, of the {EPOCHS * len(results)} it would take without ASHA.")
    print(f"For charts: localray tune show {results.experiment_path} --html digits.html")


if __name__ == "__main__":
    main()
