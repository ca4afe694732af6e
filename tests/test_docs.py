"""The manual's examples run, and its links lead somewhere."""

import re
import shutil
import tomllib
from pathlib import Path

import pytest

import pthrs

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"(?:<!-- ([^\n]*) -->\n)?```python\n(.*?)```", re.DOTALL)


def examples(page):
    """Each block that can run here, with the packages that it needs."""
    return [
        (code, note.removeprefix("needs:").replace(",", " ").split())
        for note, code in EXAMPLE.findall(page.read_text("utf-8"))
        if note != "not run"
    ]


def run(page, blocks, folder, monkeypatch):
    for name in ("model.pth", "last.ckpt"):
        shutil.copy(ROOT / "tests" / "fixtures" / name, folder)
    monkeypatch.chdir(folder)
    namespace = {"__name__": "example"}
    for code in blocks:
        exec(compile(code, page.name, "exec"), namespace)
    for value in namespace.values():
        if isinstance(value, pthrs.Checkpoint):
            value.close()


def pages(condition):
    return pytest.mark.parametrize(
        "page", list(filter(condition, PAGES)), ids=lambda page: page.name
    )


@pages(lambda page: any(not needs for _, needs in examples(page)))
def test_examples_run(page, backend, tmp_path, monkeypatch):
    run(page, [code for code, needs in examples(page) if not needs], tmp_path, monkeypatch)


@pages(lambda page: any(needs for _, needs in examples(page)))
def test_examples_with_other_packages_run(page, external, tmp_path, monkeypatch):
    for _, needs in examples(page):
        for package in needs:
            external.module(package)
    run(page, [code for code, _ in examples(page)], tmp_path, monkeypatch)


@pages(None)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    members = [name for name in dir(pthrs.Checkpoint) if not hasattr(dict, name)]
    names = [name for name in [*pthrs.__all__, *members] if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"`{name}\b", reference)] == []


def test_the_package_and_the_crate_have_one_version():
    crate = tomllib.loads((ROOT / "Cargo.toml").read_text("utf-8"))
    assert pthrs.__version__ == crate["package"]["version"]
