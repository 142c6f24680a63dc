"""The Python examples of the README and of docs/ run. Those of one page share their names."""

import re
import sys
import types
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = sorted({*MANUAL, *ROOT.glob("*.md"), *ROOT.glob("benchmarks/**/*.md")})
MOST_WORDS = 15_000


def examples(page):
    """Each is padded so that a traceback gives its line on the page."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in found]


def runs():
    """The examples of each page that need no download, and those that do."""
    for page in PAGES:
        if page.name == "recipes.md":  # It has tests of its own.
            continue
        online = [example for example in examples(page) if "from_pretrained" in example]
        offline = [example for example in examples(page) if example not in online]
        if offline:
            yield pytest.param(page, offline, id=page.name)
        if online:
            yield pytest.param(page, online, id=f"{page.name}-online", marks=pytest.mark.network)


@pytest.mark.parametrize(("page", "sources"), list(runs()))
def test_examples(page, sources, tmp_path, monkeypatch):
    module = types.ModuleType(f"examples_of_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for source in sources:
            for library in re.findall(
                r"^(?:from|import) (diffusers|peft|timm|transformers)", source, re.MULTILINE
            ):
                pytest.importorskip(library)
            try:
                exec(compile(source, str(page), "exec"), vars(module))
            except OSError as error:
                if "from_pretrained" not in source:
                    raise
                pytest.skip(f"the model cannot be downloaded: {error}")


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (file or page.name)
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)


def test_the_manual_is_short():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in MANUAL) <= MOST_WORDS
