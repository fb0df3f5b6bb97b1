import pyarrow

pyarrow.enable_signal_handlers(False)  # Their pipe stays open, and would count as a leak.
