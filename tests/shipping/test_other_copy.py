"""A host may run one copy of localray, while the job's import path leads to another."""

from tests.support import run_driver


def test_localray_is_never_pickled_by_value(tmp_path):
    (other := tmp_path / "checkout" / "localray").mkdir(parents=True)
    (other / "__init__.py").touch()
    source = f"""
        import sys
        import localray as ray

        @ray.remote
        def inner():
            return ray.is_initialized()

        @ray.remote
        def outer():
            sys.path.insert(0, {str(other.parent)!r})
            return ray.get(inner.remote())

        ray.init(num_cpus=1)
        print(ray.get(outer.remote()))
    """

    assert run_driver(tmp_path, source)[0] == "True\n"
