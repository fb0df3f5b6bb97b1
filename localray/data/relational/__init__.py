"""The operators that need all rows before they can give any: sort, group, join and shuffle.

`kernels` works on single tables and knows nothing of the runtime. Each other module is a node of
the plan, and `shuffle` has what they share. `methods` puts them on the Dataset.
"""
