"""Compare localray with Ray, multiprocessing.Pool and Dask: `python -m benchmarks --help`.

The harness needs Linux.

    __main__, rounds, report    options; who runs when; the table
    workloads/, workload        what is measured; the means to declare and time it
    engines, adapters/          who is measured; Ray's API on top of Pool and Dask
    session, driver             one life of an engine, from outside; from inside
    processes, sandbox          an engine's processes; its home and network

The driver and its workers may run on the interpreter of a peer, so `driver`, `workload` and
`workloads/` import nothing but the standard library and numpy.
"""
