"""The code in the README and the manual runs, and prints what the page says."""

import doctest
import re
import shlex
from pathlib import Path

import pytest

from tests.support.repos import downloads_in
from toolkit.__main__ import main
from toolkit.testing import CaptureStdout

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|pycon|console)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def runnable_pages():
    for page in PAGES:
        if blocks := BLOCK.findall(page.read_text(encoding="utf-8")):
            yield pytest.param(page, blocks, id=page.name, marks=downloads_in("".join(code for _, code in blocks)))


@pytest.mark.parametrize(("page", "blocks"), list(runnable_pages()))
def test_page_runs(page, blocks, tmp_path, monkeypatch):
    """A page's blocks share one namespace and start in an empty folder."""
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for language, code in blocks:
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
            continue
        if language == "console":
            for arguments, shown in re.findall(r"^\$ training-toolkit (.*)\n([^$]*)", code, re.MULTILINE):
                with CaptureStdout() as captured:
                    main(shlex.split(arguments))
                assert captured.out == shown
            continue
        session, report = doctest.DocTestParser().get_doctest(code, namespace, page.name, page.name, 0), []
        assert not runner.run(session, out=report.append, clear_globs=False).failed, "".join(report)
        namespace = session.globs


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)[^)]*\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
