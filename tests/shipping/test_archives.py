"""Which files are shipped, and what unpacking refuses."""

import io
import os
import stat
import zipfile

import pytest

from localray.driver import selection
from localray.shipping import archives
from tests.environments import write


def unpacked(data, root, **options):
    root.mkdir()
    archives.unpack(io.BytesIO(data), root, **{"is_wheel": False, "drops_top": False, **options})
    return sorted(str(path.relative_to(root)) for path in root.rglob("*"))


def archive(*entries):
    """An entry is a file's name, or a link's name and target."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as file:
        for entry in entries:
            name, target = (entry, "") if isinstance(entry, str) else entry
            member = zipfile.ZipInfo(name)
            member.external_attr = (stat.S_IFLNK if target else stat.S_IFREG) << 16
            file.writestr(member, target)
    return data.getvalue()


def selected(root, excludes=()):
    return {
        name for name, path in selection.of_working_dir(root, excludes).items() if path.is_file()
    }


def test_ignore_files_apply_as_in_git(tmp_path):
    rules = {
        ".gitignore": "\ufeff*.log\r\n!keep.log\r\nbuild/\r\n!build/wanted\r\n/top\r\n!\r\n",
        ".rayignore": "private\n",
        "sub/.gitignore": "/local\n!sub.log\n",
    }
    kept = ["keep.log", "local", "sub/build", "sub/deep/local", "sub/sub.log", "sub/top"]
    left = ["a.log", "build/wanted", "private", "sub/a.log", "sub/local", "top"]
    defaults = [".git/HEAD", ".venv/a", "venv/a", "sub/__pycache__/a"]
    write(tmp_path, rules | dict.fromkeys(kept + left + defaults, ""))

    assert selected(tmp_path) == {*rules, *kept}
    assert selected(tmp_path, [".*ignore", "/sub/", "keep.log"]) == {"local"}


def test_variables_switch_off_the_usual_rules(tmp_path, monkeypatch):
    write(tmp_path, {".gitignore": "a", "a": "", "b": "", "venv/c": ""})
    monkeypatch.setenv("RAY_RUNTIME_ENV_IGNORE_GITIGNORE", "1")
    monkeypatch.setenv("RAY_OVERRIDE_RUNTIME_ENV_DEFAULT_EXCLUDES", "b")

    assert selected(tmp_path) == {".gitignore", "a", "venv/c"}


def test_links_are_shipped_as_their_targets_and_oddities_are_left(tmp_path):
    write(tmp_path, {"outside/data": "text", "root/é.sh": ""})
    root = tmp_path / "root"
    links = {"file": "../outside/data", "tree": "../outside", "loop": ".", "up": "..", "no": "no"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe")
    (root / "empty").mkdir()
    (root / "é.sh").chmod(0o700)

    names = unpacked(archives.pack(selection.of_working_dir(root, ())), copy := tmp_path / "copy")

    assert names == ["empty", "file", "tree", "tree/data", "é.sh"]
    assert (copy / "file").read_text() == "text"
    assert not (copy / "file").is_symlink()
    assert [os.access(copy / name, os.X_OK) for name in ("é.sh", "file")] == [True, False]


def test_an_archive_depends_on_names_and_contents_alone(tmp_path):
    def packed(name, files):
        return archives.pack(selection.of_working_dir(write(tmp_path / name, files), ()))

    first = packed("first", {"a": "1", "b": "2"})
    os.utime(write(tmp_path / "second", {"b": "2"}) / "b", (0, 0))

    assert packed("second", {"a": "1"}) == first
    assert packed("third", {"a": "1", "b": "3"}) != first


@pytest.mark.parametrize(
    "entries",
    [
        ["../outside"],
        ["a/../../outside"],
        ["{tmp}/outside"],
        [("link", "..")],
        [("link", "{tmp}"), "link/outside"],
        [("here", "."), ("link", "here/..")],
        [("here", "."), ("here/link", ".."), "here/link/outside"],
        [("top/link", "../outside")],
    ],
    ids=str,
)
def test_nothing_leads_outside_the_directory(tmp_path, entries):
    def place(entry):
        return entry.format(tmp=tmp_path) if isinstance(entry, str) else tuple(map(place, entry))

    with pytest.raises((ValueError, FileExistsError), match=r"leads outside|exists"):
        unpacked(archive(*map(place, entries)), tmp_path / "root", drops_top=True)

    assert os.listdir(tmp_path) == ["root"]


@pytest.mark.parametrize(
    ("entries", "options", "names"),
    [
        (["top/a", "__MACOSX/top/._a"], {"drops_top": True}, ["a"]),
        (["top/a"], {}, ["top", "top/a"]),
        (["top/a", "b"], {"drops_top": True}, ["b", "top", "top/a"]),
        (["only"], {"drops_top": True}, ["only"]),
        (["a", ("sub/link", "../a")], {}, ["a", "sub", "sub/link"]),
        (["x-1.data/purelib/x.py"], {"is_wheel": True, "drops_top": True}, ["x.py"]),
    ],
)
def test_an_archive_is_laid_out_for_import(tmp_path, entries, options, names):
    assert unpacked(archive(*entries), tmp_path / "root", **options) == names


def test_the_limit_counts_what_an_archive_unpacks_to(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "SIZE_LIMIT", 10_000)
    with zipfile.ZipFile(tmp_path / "small.zip", "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("zeros", bytes(20_000))

    with pytest.raises(ValueError, match=r"exceed the limit.*zeros"):
        archives.read(tmp_path / "small.zip")
