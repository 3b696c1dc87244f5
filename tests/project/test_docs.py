"""The manual's code runs, and its links lead somewhere."""

import os
import re
from pathlib import Path

import pytest

from tests.support.isolation import isolated

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_page(page, folder):
    os.chdir(folder)
    names = {"__name__": "__main__"}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), names)
    return "autofit" in names


@pytest.mark.parametrize("page", filter(blocks, PAGES), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path):
    assert isolated(run_page, page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
