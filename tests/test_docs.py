"""Every example and every Python block in the manual runs, and its commands are valid."""

import re
import runpy
import shlex

import pytest
from helpers import ROOT

import mcvae
from experiments.cli import flags, jobs

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md"))]
EXAMPLES = [
    pytest.param(
        path, marks=[pytest.mark.optimized] * (path.stem in ("sequence_vae", "numpyro_vae"))
    )
    for path in sorted(ROOT.glob("examples/*.py"))
]
ESTIMATORS_PAGE = ROOT / "docs/guides/estimators.md"


def get_page_id(page):
    return str(page.relative_to(ROOT).with_suffix(""))


def find_python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example_runs(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_page_links_and_commands_are_valid(page, monkeypatch):
    text = page.read_text()
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    monkeypatch.chdir(ROOT)
    for command in re.findall(r"^python launch\.py (--.*)", text.replace("\\\n", ""), re.MULTILINE):
        texts = flags.parse_command(shlex.split(command, comments=True)).flag_texts
        assert jobs.parse_config({n: x for n, x in texts.items() if not x.endswith(".csv")})


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(find_python_blocks, PAGES)], ids=get_page_id)
def test_page_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in find_python_blocks(page):
        exec(block, namespace)


@pytest.mark.parametrize("path", sorted(ROOT.glob("experiments/configs/*")), ids=lambda p: p.stem)
def test_flagfile_is_valid_and_documented(path):
    assert jobs.parse_config(flags.parse_command([f"--flagfile={path}"]).flag_texts)
    assert any(f"`{path.stem}`" in page.read_text() for page in PAGES)


@pytest.mark.parametrize("name", mcvae.ESTIMATORS)
def test_estimator_table_matches_declaration(name):
    declared = mcvae.ESTIMATORS[name].declaration
    latents = "any" if "scored" in declared.latents else ", ".join(declared.latents)
    cells = (
        declared.objective,
        latents,
        ", ".join(declared.structures) or "none",
        "yes" if declared.biased else "no",
    )
    assert f"| `{name}` | {' | '.join(cells)} |" in ESTIMATORS_PAGE.read_text()


def test_reference_lists_every_public_name():
    reference = (ROOT / "docs/reference/api.md").read_text() + ESTIMATORS_PAGE.read_text()
    for module in (
        mcvae,
        mcvae.data,
        mcvae.diagnostics,
        mcvae.models,
        mcvae.objectives,
        mcvae.runs,
        mcvae.testing,
        mcvae.training,
    ):
        assert not [name for name in module.__all__ if not re.search(rf"[`.]{name}\b", reference)]
