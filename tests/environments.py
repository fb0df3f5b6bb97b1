"""What the tests of runtime environments share. Workers import it, so it has no pytest."""

import importlib
import zipfile

import localray as ray


@ray.remote
def call(function, *args):
    return function(*args)


def version(name):
    return importlib.import_module(name).VALUE


def values(*modules):
    return list(map(version, modules))


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, "utf-8")
    return root


def write_zip(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return path


def write_wheel(directory, name, version="1.0", requires=()):
    """Its module has its version in VALUE."""
    info = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files = {
        f"{name}/__init__.py": f"VALUE = {version!r}",
        f"{info}/METADATA": "\n".join([*metadata, *(f"Requires-Dist: {r}" for r in requires)]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in [*files, f"{info}/RECORD"])
    return write_zip(directory / f"{name}-{version}-py3-none-any.whl", files)
