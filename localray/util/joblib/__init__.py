"""Runs joblib's work, and so scikit-learn's `n_jobs`, as tasks."""

__all__ = ["register_ray"]


def register_ray() -> None:
    """Make the backend "ray" known to joblib, for `joblib.parallel_config(backend="ray")`."""
    from joblib import register_parallel_backend

    from localray.util.joblib.ray_backend import RayBackend

    register_parallel_backend("ray", RayBackend)
