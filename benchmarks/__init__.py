"""Compare localray with Ray, multiprocessing.Pool and Dask. The harness needs Linux.

    python -m benchmarks          suites of workloads, as a table
    python -m benchmarks.grain    the smallest task that is worth running in parallel
    python -m benchmarks.chart    those figures, as a picture
    python -m benchmarks.soak     whether any process grows under a long, mixed load

    options, rounds, report     what was asked for; who runs when; the table
    workloads/, workload        what is measured; the means to declare and time it
    engines, adapters/          who is measured; Ray's API on top of Pool and Dask
    data_files, data_peers      the files of the `data` suite; its programs for DuckDB and Daft
    training                    the programs of the `train` suite, for Train and for torchrun
    serving, wrk                the applications of the `serve` suite; the load on them
    session, driver             one life of an engine, from outside; from inside
    processes, sandbox          an engine's processes; its home and network

The driver and its workers may run on the interpreter of a peer, so `driver`, `workload` and the
workloads that peers run import nothing but the standard library, numpy and psutil. A workload
imports any other library inside its function, and is skipped without one that it names in `needs`.
"""
