"""Scalers, encoders and other preparations of features.

They run on Arrow tables, so the columns that they do not name stay exactly as they were.
"""

from localray.data.preprocessors.chain import Chain
from localray.data.preprocessors.concatenator import Concatenator
from localray.data.preprocessors.encoder import (
    Categorizer,
    LabelEncoder,
    OneHotEncoder,
    OrdinalEncoder,
)
from localray.data.preprocessors.imputer import SimpleImputer
from localray.data.preprocessors.scaler import (
    MaxAbsScaler,
    MinMaxScaler,
    Normalizer,
    RobustScaler,
    StandardScaler,
)

__all__ = [
    "Categorizer",
    "Chain",
    "Concatenator",
    "LabelEncoder",
    "MaxAbsScaler",
    "MinMaxScaler",
    "Normalizer",
    "OneHotEncoder",
    "OrdinalEncoder",
    "RobustScaler",
    "SimpleImputer",
    "StandardScaler",
]
