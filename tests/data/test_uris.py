"""Files on a web server and in S3. Their clients keep threads and sockets, so a script reads."""

import functools
import gzip
import http.server
import io
import threading

import pyarrow as pa
import pyarrow.parquet
import pytest

from tests.s3 import s3  # noqa: F401
from tests.support import run_driver


def parquet_of(**columns):
    file = io.BytesIO()
    pa.parquet.write_table(pa.table(columns), file)
    return file.getvalue()


class Files(http.server.SimpleHTTPRequestHandler):
    """It cannot send ranges, and it does not tell the size of a file that is asked for so."""

    def send_header(self, keyword, value):
        if not (keyword == "Content-Length" and "unsized" in self.path):
            super().send_header(keyword, value)

    def log_message(self, *_):
        pass


@pytest.fixture
def web(tmp_path):
    pytest.importorskip("aiohttp", reason="needs fsspec[http]")
    handler = functools.partial(Files, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
        thread.join()


def test_files_on_a_web_server(web, tmp_path):
    (tmp_path / "a b.csv").write_text("x\n1\n2\n")
    (tmp_path / "packed.csv.gz").write_bytes(gzip.compress(b"x\n3\n"))
    (tmp_path / "large.csv").write_text("x\n" + f"{'y' * 999}\n" * 12_000)
    (tmp_path / "table.parquet").write_bytes(parquet_of(x=[4]))

    run_driver(
        tmp_path,
        f"""
        import pytest
        import localray
        from localray.data import read_csv, read_parquet

        localray.init("local", num_cpus=1)
        for name in "a b.csv", "a%20b.csv", "a b.csv?unsized", "a b.csv?key=a/b":
            assert read_csv("{web}/" + name).take_all() == [dict(x=1), dict(x=2)], name
        assert read_csv("{web}/packed.csv.gz").take_all() == [dict(x=3)]
        assert read_csv("{web}/large.csv").count() == 12_000
        assert read_parquet("{web}/table.parquet").take_all() == [dict(x=4)]
        with pytest.raises(FileNotFoundError, match="absent.csv"):
            read_csv("{web}/absent.csv")
        login = "{web}".replace("://", "://me:hush@")
        for read, name in (read_csv, "absent.csv"), (read_parquet, "a b.csv"):
            with pytest.raises((FileNotFoundError, ValueError), match=name) as failure:
                read(login + "/" + name + "?signature=hush").take_all()
            assert "hush" not in str(failure.value)
        """,
    )


def test_s3_keys_that_a_uri_cannot_hold(s3, tmp_path):  # noqa: F811
    keys = ["a b.csv", "größe [1].csv", "run #2.csv", "100% done.csv", "a+b.csv"]
    for number, key in enumerate(keys):
        s3.put(key, f"x\n{number}\n".encode())
    s3.put("my tables/year=2024/part 0.parquet", parquet_of(x=[5]))

    run_driver(
        tmp_path,
        f"""
        import localray
        from localray.data import read_csv, read_parquet

        localray.init("local", num_cpus=1)
        uris = ["s3://bucket/" + key + {s3.query!r} for key in [*{keys!r}, "a%20b.csv"]]
        assert [row["x"] for row in read_csv(uris).take_all()] == [0, 1, 2, 3, 4, 0]
        assert read_parquet("s3://bucket/my tables{s3.query}").take() == [dict(x=5, year="2024")]
        """,
    )


def test_no_message_repeats_the_keys_in_an_s3_uri(s3, tmp_path):  # noqa: F811
    (tmp_path / "model").mkdir()

    stdout, stderr = run_driver(
        tmp_path,
        f"""
        import pytest
        import localray
        from localray import data, tune

        localray.init("local", num_cpus=1)
        good = "s3://me:hush@bucket/runs{s3.query}"
        for uri, cause in [
            (good + "&secret_key=hush", "Unexpected query parameter"),
            (good.replace("hush", "hush hush"), "Cannot parse"),
            (good.replace("hush", "hush/hush"), "%2F"),
        ]:
            with pytest.raises(ValueError, match=cause) as failure:
                data.read_csv(uri)
            print(failure.value)

        def trainable(config):
            tune.report(dict(x=1), checkpoint=tune.Checkpoint("{tmp_path}/model"))

        results = tune.Tuner(trainable, run_config=tune.RunConfig("one", storage_path=good)).fit()
        assert results[0].checkpoint.path.startswith("s3://me:hush@bucket/runs/one/")
        print(results)
        with pytest.raises(Exception, match="no experiment") as failure:
            tune.Tuner.restore(good, trainable)
        print(failure.value)
        """,
    )

    assert "s3://***@bucket/runs/one" in stdout
    assert "hush" not in stdout + stderr


def test_writes_to_s3_are_whole_and_resume(s3, tmp_path):  # noqa: F811
    s3.put("out put/old.parquet", parquet_of(id=[-1]))
    s3.put("out put.txt", b"A neighbour.")

    run_driver(
        tmp_path,
        """
        import pytest
        import localray
        from localray.data import range, read_parquet

        def write(failing_at, **options):
            def step(row):
                return {**row, "k": "a/b", "run": failing_at, "_": 1 / (row["id"] - failing_at)}

            steps = range(4, override_num_blocks=4).map(step)
            steps.write_parquet(out, partition_cols=["k"], mode="overwrite", **options)

        localray.init("local", num_cpus=1)
        out = "s3://bucket/out put/"
        for options in {}, {"resume": True}:
            with pytest.raises(ZeroDivisionError):
                write(3, **options)
            assert read_parquet(out).take_all() == [{"id": -1}]
        write(9, resume=True)
        rows = read_parquet(out + "k=*/*.parquet").take_all()
        assert [(row["id"], row["k"]) for row in rows] == [(n, "a/b") for n in (0, 1, 2, 3)]
        assert (rows[0]["run"], rows[3]["run"]) == (3, 9)
        """,
    )

    objects = [key for key in s3.keys() if not key.endswith("/")]  # noqa: SIM118
    assert [key.rpartition("/")[0] for key in objects] == ["", *["out put/k=a%2Fb"] * 4]
    assert not [key for key in s3.keys() if "_localray" in key]  # noqa: SIM118
