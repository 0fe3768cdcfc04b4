"""The examples in the docs run, and print what the docs show. `make docs` updates that."""

import re
import subprocess
import sys

import pytest

from tools import docs

CHAPTERS = sorted((docs.ROOT / "docs/book").glob("*.md"), key=lambda x: int(x.name.split("-")[0]))

STALE = """\
```python
print(6 * 7)
```
```text
41
```
"""


@pytest.mark.parametrize("page", docs.PAGES, ids=lambda page: page.stem)
def test_a_page_shows_what_its_examples_print(page):
    is_well, report = docs.update_apart(page, check=True)
    assert is_well, report
    if docs.UNAVAILABLE in report:
        pytest.skip(report)


def test_each_chapter_has_an_exercise_that_runs_and_a_folded_answer():
    block = r"```python\n[^`]+```\n"
    answer = rf"<details markdown><summary>Answer</summary>\n\n{block}```text\n[^`]+```\n"
    exercise = rf"\*\*Try it\.\*\* [^\n]+\n\n{block}\n{answer}.+</details>"
    assert [x.name for x in CHAPTERS if not re.search(exercise, x.read_text("utf-8"), re.S)] == []


def test_the_book_names_each_decision_before_a_report_shows_it():
    book = "".join(chapter.read_text("utf-8") for chapter in CHAPTERS)
    reports = re.finditer(r"scheduler launches .*?\n  It ", book, re.S)
    shown = [(x, at) for at in reports for x in re.findall(r"^    (\w[\w ]*?)  ", at[0], re.M)]
    assert len(shown) > 50
    assert {topic for topic, at in shown if f"`{topic}`" not in book[: at.start()]} == set()


def test_stale_output_fails_the_check_until_it_is_rewritten(tmp_path, monkeypatch):
    monkeypatch.setenv("REFUSE_CACHE_DIR", str(tmp_path))  # so that it is put back
    page = tmp_path / "page.md"
    page.write_text(STALE)
    assert not docs.update(page, check=True)
    assert page.read_text() == STALE
    assert docs.update(page, check=False)
    assert page.read_text() == STALE.replace("41", "42")


def test_a_link_needs_its_file_and_its_definition(tmp_path):
    (tmp_path / "a.py").write_text("class Here:\n    def too(self): ...\n")
    page = tmp_path / "page.md"
    page.write_text("[`Here.too`](a.py), [`gone`](a.py), [`a.py`](a.py) and [lost](b.md#top)")
    assert list(docs.broken_links(page)) == [
        "page.md: a.py no longer defines gone",
        "page.md links to b.md, which does not exist",
    ]


def test_the_first_reading_is_as_short_as_it_says():
    assert 3000 < docs.linked_lines(docs.ROOT / "docs/code.md", "A first reading") < 4000


def test_the_site_builds_and_lists_every_page(tmp_path):
    pytest.importorskip("mkdocs")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", str(tmp_path)]
    run = subprocess.run(command, cwd=docs.ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "source/refuse/segment.py" in (tmp_path / "code.html").read_text("utf-8")
