"""Tables line up on a screen, whatever their cells hold."""

import pyte

from localray.core import text


def test_columns_line_up_on_a_terminal():
    names = ["plain", "学習率", "cafe\u0301", "🚀", "a\tb\n", "\x1b[31m"]
    screen = pyte.Screen(40, len(names))

    pyte.Stream(screen).feed("\r\n".join(text.table([name, "|"] for name in names)))

    assert [screen.buffer[row][10].data for row in range(len(names))] == ["|"] * len(names)


def test_no_line_ends_in_padding():
    assert text.table([["a", ""], ["bcd", "e"]]) == ["a", "bcd  e"]
    assert text.table([]) == []
