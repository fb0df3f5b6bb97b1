"""Hypothesis runs a quick, fixed set. `LOCALRAY_TEST_EXAMPLES=10000` searches afresh instead."""

import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

_EXAMPLES = int(os.environ.get("LOCALRAY_TEST_EXAMPLES", 0))

quick = settings(
    max_examples=_EXAMPLES or 60,
    derandomize=not _EXAMPLES,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)

# Drawing from all of Unicode would first cost seconds, to build a table.
names = st.text("aB$ /\0\né😀", max_size=4)
texts = names | st.just("a\udc80")
