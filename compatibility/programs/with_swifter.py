"""swifter applies a function to the groups of a frame in tasks."""

import pandas as pd
import ray
import swifter  # noqa: F401 (It adds the accessor.)


def spread(group):
    return group.max() - group.min()


ray.init(num_cpus=2, include_dashboard=False)
frame = pd.DataFrame({"key": [n % 7 for n in range(6000)], "value": range(6000)})
parallel = frame.swifter.groupby("key")["value"].apply(spread)
pd.testing.assert_series_equal(parallel, frame.groupby("key")["value"].apply(spread))
