"""Programs written against a release keep working, and what was stored with it still opens."""

import re
from pathlib import Path

import pytest
import record
import torch

import fusewise
from support.model_checks import FusedCalls

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/schemas.txt"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def by_name(lines):
    return {line.partition("(")[0]: line for line in lines}


def without_additions(current, released):
    """`current`, less its new keyword-only parameters that have defaults."""
    pattern = r"(.*?)\((.*?)\)( -> .*)?"
    name, now, returns = re.fullmatch(pattern, current).groups("")
    before = re.fullmatch(pattern, released)[2].split(", ")
    kept, keyword_only = [], False
    for parameter in now.split(", "):
        keyword_only |= parameter == "*"
        if parameter in before or not (keyword_only and (parameter == "*" or "=" in parameter)):
            kept.append(parameter)
    return f"{name}({', '.join(kept)}){returns}"


def test_only_optional_keywords_count_as_additions():
    assert without_additions("f(x, *, a=1, b=2)", "f(x, *, b=2)") == "f(x, *, b=2)"
    assert without_additions("f(x, *, a=1) -> Tensor", "f(x) -> Tensor") == "f(x) -> Tensor"
    for broken in ("f(x, y=1, *, b=2)", "f(x, *, a, b=2)", "f(x, *, b=3)", "f(z, *, b=2)", "f(x)"):
        assert without_additions(broken, "f(x, *, b=2)") != "f(x, *, b=2)"


def test_there_is_a_release():
    assert RELEASES


@each_release
@pytest.mark.parametrize("kind", [record.schemas, record.signatures], ids=lambda f: f.__name__)
def test_interface(release, kind):
    current = by_name(kind())
    for name, line in by_name((release / f"{kind.__name__}.txt").read_text().splitlines()).items():
        if not name.startswith("fusewise::_"):
            assert without_additions(current[name], line) == line


@each_release
def test_exported_program(release):
    expected = torch.load(release / "expected.pt")
    program = torch.export.load(release / "program.pt2")
    assert "fusewise.add_rms_norm" in str(program.graph)
    for runnable in (program, fusewise.decompose(program)):
        torch.testing.assert_close(runnable.module()(expected["x"]), expected["program"])


@each_release
def test_pickle_of_a_patched_model(release):
    pytest.importorskip("timm")
    pytest.importorskip("transformers")
    expected = torch.load(release / "expected.pt")
    model = torch.load(release / "patched_model.pt", weights_only=False)
    torch.testing.assert_close(model(expected["x"]), expected["model"])
    x = expected["x"].requires_grad_()
    assert model[0](x).grad_fn.name() == "fusewise::rms_norm_backward"
    assert set(fusewise.patch(model).replaced) >= set(expected["replaced"])
    fusewise.unpatch(model)
    assert "fusewise" not in model[0](x).grad_fn.name()
    torch.testing.assert_close(model(x), expected["model"])


@pytest.mark.parametrize("release", RELEASES[2:], ids=lambda folder: folder.name)
def test_pickle_with_options(release):
    """They came with 0.3."""
    expected = torch.load(release / "expected.pt")
    model = torch.load(release / "with_options.pt", weights_only=False)
    with FusedCalls() as calls:
        torch.testing.assert_close(model(expected["x"].bfloat16()), expected["with_options"])
    assert calls["_fp8_gate"] and vars(model)["_fusewise"].region is not None


@each_release
def test_state_dict(release):
    pytest.importorskip("timm")
    pytest.importorskip("transformers")
    expected = torch.load(release / "expected.pt")
    model = record.layers()
    fusewise.patch(model)
    model.load_state_dict(torch.load(release / "state_dict.pt"), strict=True)
    torch.testing.assert_close(model(expected["x"]), expected["model"])
