"""Writes the pages of the manual that are made from the code.

python3 dev.py --with test -m compatibility.pages
"""

from pathlib import Path

from compatibility import reference, table

DOCS = Path(__file__).parent.parent / "docs" / "reference"
PAGES = {"api.md": reference.page, "compatibility.md": table.page}

if __name__ == "__main__":
    for name, make in PAGES.items():
        (DOCS / name).write_text(make(), encoding="utf-8")
