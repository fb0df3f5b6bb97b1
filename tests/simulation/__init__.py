"""A whole cluster in one thread, with every delay and fault drawn from a seed.

    kernel      a clock, processes and sockets
    switching   takes the CPU from a thread between two calls
    seams       puts those under the real code
    parties     control, nodes, workers and drivers
    programs    what drivers, tasks and actors do
    drills      faults that a driver causes on purpose, with no error excused
    faults      what strikes the cluster at random
    checks      what must hold after every step, and at rest
    world       one seed, from start to end

See docs/internals/simulation.md.
"""
