"""Tables line up on a screen, whatever their cells hold."""

import pyte

from localray.core import text


def test_columns_line_up_on_a_terminal():
    names = ["plain", "学習率", "cafe\u0301", "🚀", "a\tb\n", "\x1b[31m"]
    screen = pyte.Screen(40, len(names))

    pyte.Stream(screen).feed("\r\n".join(text.table([name, "|"] for name in names)))

    assert [screen.buffer[row][10].data for row in range(len(names))] == ["|"] * len(names)


def test_only_the_credentials_of_a_uri_are_masked():
    for given, shown in {
        "at s3://me:a/b@bucket/x (denied)": "at s3://***@bucket/x (denied)",
        "sftp://me:a@b@host/x": "sftp://***@host/x",
        "https://token@host/x?n=1&X-Amz-Signature=a": "https://***@host/x?n=1&X-Amz-Signature=***",
    }.items():
        assert text.without_credentials(given) == shown
    for plain in "hdfs://host:8020/me@home", "abfs://container@account/x", "/runs/a:b@c?key=1":
        assert text.without_credentials(plain) == plain


def test_no_line_ends_in_padding():
    assert text.table([["a", ""], ["bcd", "e"]]) == ["a", "bcd  e"]
    assert text.table([]) == []
