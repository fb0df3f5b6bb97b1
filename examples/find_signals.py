"""Find three faint tones in two million noisy readings, first serially and then on every CPU.

The readings were taken at irregular times, so an FFT does not apply: each frequency has to be
tried against all of them. They go into shared memory once, a task for each frequency reads them
in place, and an actor keeps the score.

    python examples/find_signals.py
"""

import time

import numpy as np

import localray as ray

READINGS = 2_000_000
FREQUENCIES = range(1, 65)  # Hz
HIDDEN_TONES = [7, 23, 41]
BLOCK = 8192  # Readings at a time: few enough for the intermediate arrays to stay in cache.


def record():
    """One row of times and one of values, in which the noise is 50 times as loud as a tone."""
    random = np.random.default_rng(seed=0)
    times = np.sort(random.uniform(0, 1, READINGS))
    tones = sum(0.02 * np.sin(2 * np.pi * frequency * times) for frequency in HIDDEN_TONES)
    return np.stack([times, tones + random.normal(size=READINGS)])


def amplitude(readings, frequency):
    """How loud `frequency` is in the readings."""
    total = 0j
    for start in range(0, READINGS, BLOCK):
        times, values = readings[:, start : start + BLOCK]
        total += np.sum(values * np.exp(2j * np.pi * frequency * times))
    return float(2 * abs(total) / READINGS)


@ray.remote
class Spectrum:
    """An actor: state in a process of its own, with calls that run in order."""

    def __init__(self):
        self.amplitudes = {}

    def add(self, frequency, value):
        self.amplitudes[frequency] = value

    def read(self):
        return self.amplitudes


def search_in_parallel(readings):
    shared = ray.put(readings)  # Tasks get a read-only view of this one copy.
    task = ray.remote(amplitude)
    spectrum = Spectrum.remote()
    for frequency in FREQUENCIES:
        # Neither call waits. The actor's runs when the task's result is there.
        spectrum.add.remote(frequency, task.remote(shared, frequency))
    return ray.get(spectrum.read.remote())


def search_serially(readings):
    return {frequency: amplitude(readings, frequency) for frequency in FREQUENCIES}


def timed(function, *args):
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


readings = record()
print(f"Trying {len(FREQUENCIES)} frequencies on {readings.nbytes / 1e6:.0f} MB of readings")

expected, serial_seconds = timed(search_serially, readings)
print(f"Serial:   {serial_seconds:.2f} s")

_, init_seconds = timed(ray.init)
found, parallel_seconds = timed(search_in_parallel, readings)
print(f"Parallel: {parallel_seconds:.2f} s, after {init_seconds:.2f} s for init()")

np.testing.assert_allclose([found[frequency] for frequency in FREQUENCIES], [*expected.values()])
loudest = sorted(sorted(found, key=found.get)[-len(HIDDEN_TONES) :])
assert loudest == HIDDEN_TONES, loudest
print(f"Both runs agree: tones at {loudest} Hz")

cpus = ray.cluster_resources()["CPU"]
print(f"Speed-up: {serial_seconds / parallel_seconds:.2f}x on {cpus:g} CPUs")
