"""The published libraries that are tried, and the environments that they share."""

from typing import NamedTuple


class Library(NamedTuple):
    distribution: str
    environment: str
    remark: str = ""  # For the manual.


# Each environment, and what it needs besides its libraries. They are apart since their pins clash.
ENVIRONMENTS = {
    "flaml": ["lightgbm", "optuna", "ray[tune]", "scikit-learn", "xgboost-cpu"],
    "flower": ["moto[server]", "ray[data]"],
    "hydra": [],
    "numpy1": ["numpy<2", "pandas<3", "pyarrow<24", "ray[tune]", "xgboost<2.1"],
    "smallpond": ["duckdb<1.4", "numpy<2", "pandas<3", "smallpond>=0.15"],
    "torch": ["lightgbm", "optuna", "ray[tune]", "xgboost-cpu"],
    "workflows": ["fugue[duckdb,sql]", "moto[server]", "ray[data]"],
}

# The program of each is programs/with_NAME.py.
LIBRARIES = {
    "awswrangler": Library("awswrangler", "flower"),
    "awswrangler_modin": Library("awswrangler", "workflows", "Beside Modin, it runs on Data."),
    "cubed": Library("cubed", "flower"),
    "daft": Library("daft", "flower", "`daft[ray]` requires a Ray before 2.60."),
    "econml": Library("econml", "torch"),
    "evotorch": Library("evotorch", "torch", "A `seed` together with actors fails on Ray itself."),
    "flaml": Library("flaml", "flaml", "`flaml[ray]` requires a Ray before 2.5."),
    "flaml_serial": Library("flaml", "flaml", "Without a runtime."),
    "flower": Library("flwr", "flower", "`flwr[simulation]` requires Ray 2.55.1."),
    "flower_legacy": Library("flwr", "flower"),
    "fugue": Library("fugue", "workflows", "Its Ray engine runs on Data."),
    "hamilton": Library("apache-hamilton", "workflows"),
    "hydra": Library(
        "hydra-ray-launcher",
        "hydra",
        "It requires an older cloudpickle than localray does, so install it second.",
    ),
    "modin": Library("modin", "workflows"),
    "neuralforecast": Library("neuralforecast", "torch"),
    "prefect": Library("prefect-ray", "workflows"),
    "pydvl": Library(
        "pydvl", "numpy1", "Its `permutation_montecarlo_shapley` fails on Ray itself."
    ),
    "pymoo": Library("pymoo", "workflows"),
    "ray_map": Library("ray-map", "hydra"),
    "smallpond": Library("smallpond", "smallpond", "With DuckDB 1.3."),
    "swifter": Library("swifter", "numpy1"),
    "unidist": Library("unidist", "hydra"),
    "xgboost_ray": Library("xgboost-ray", "numpy1", "With XGBoost 2.0."),
}
