"""The rules of the repository itself."""

import ast
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd

import medcl_nb

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted(  # a folder's numbers run on through its sub-folders
    (ROOT / "nbs").glob("[0-9]_*/**/*.ipynb"),
    key=lambda path: (path.relative_to(ROOT / "nbs").parts[0], path.name),
)


def modules(root):
    files = (root / "medcl_nb").rglob("*.py")
    return {
        path.relative_to(root).as_posix(): path.read_text("utf-8") for path in files
    }


def module_of(notebook):
    return re.search(r"default_exp ([\w.]+)", notebook.read_text("utf-8"))[1]


def test_the_export_is_in_step_with_the_notebooks(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    (tmp_path / "medcl_nb").mkdir()
    for name in ("pyproject.toml", "medcl_nb/__init__.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    export = Path(sys.executable).with_name("nbdev-export")
    subprocess.run([export], cwd=tmp_path, check=True)
    fresh, committed = modules(tmp_path), modules(ROOT)
    stale = [
        name for name in fresh | committed if fresh.get(name) != committed.get(name)
    ]
    assert not stale, "Run `make export`, and delete modules that have no notebook."


def test_modules_import_from_lower_numbers_only():
    place = {module_of(notebook): number for number, notebook in enumerate(NOTEBOOKS)}
    edges = []
    for name in place:
        source = (ROOT / "medcl_nb" / f"{name.replace('.', '/')}.py").read_text("utf-8")
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.level and node.module:
                target = ".".join([*name.split(".")[: -node.level], node.module])
                edges.append((name, target))
            elif "medcl_nb." in (getattr(node, "module", None) or ""):
                edges.append((name, node.module.removeprefix("medcl_nb.")))
    assert ("learning.learner", "base.errors") in edges
    assert [
        (name, target) for name, target in edges if place[target] >= place[name]
    ] == []


def test_help_and_check_do_not_import_torch(sites):
    script = f"""
import contextlib, sys
from medcl_nb.apps.cli import main
with contextlib.suppress(SystemExit):
    main(["--help"])
assert main(["check", {str(sites[0])!r}]) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_public_name_exists():
    promised = {"Site", "Learner", "Results", "Method", "check_method", "compare"}
    assert promised <= set(medcl_nb.__all__)
    for name in medcl_nb.__all__:
        assert getattr(medcl_nb, name).__name__ == name


def test_nothing_is_pickled():
    for name, source in modules(ROOT).items():
        assert not re.search(
            r"pickle|(?<!\.)torch\.(save|load)\(|save_state", source
        ), name


def test_notebook_outputs_show_no_path_of_their_author():
    for notebook in (ROOT / "nbs").rglob("*.ipynb"):
        for cell in json.loads(notebook.read_text("utf-8"))["cells"]:
            shown = json.dumps(cell.get("outputs", []))
            assert not re.search(r"""[ "'(]/(tmp|home|Users|root|work)/""", shown), (
                notebook
            )


def test_every_link_to_a_notebook_leads_to_one():
    pages = [*(ROOT / "nbs").rglob("*.ipynb"), *ROOT.glob("*.md")]
    links = [
        (page, target)
        for page in pages
        for target in re.findall(r"\]\(([^):#]+\.ipynb)", page.read_text("utf-8"))
    ]
    assert len(links) > 100
    assert [link for link in links if not (link[0].parent / link[1]).exists()] == []


def test_guides_and_experiments_begin_by_installing_in_colab():
    for folder in "guides", "experiments":
        for notebook in (ROOT / "nbs" / folder).glob("*.ipynb"):
            cells = json.loads(notebook.read_text("utf-8"))["cells"]
            first = next(cell for cell in cells if cell["cell_type"] == "code")
            assert "%pip install" in "".join(first["source"]), notebook


def test_the_readme_s_figures_are_those_of_the_score_files():
    readme, scores = (
        (ROOT / "README.md").read_text("utf-8"),
        ROOT / "nbs/results/scores",
    )
    folds = pd.read_csv(scores / "ridge-default.csv")
    skin, fundus = (folds.set_index("benchmark").loc[one] for one in ("skin", "fundus"))
    rows = {"Final accuracy": "faa", "Macro F1": "faf", "Majority guess": "majority"}
    for title, name in rows.items():
        assert f"| {title} | {skin[name]:.3f} | {fundus[name]:.3f} |" in readme
    site = pd.read_csv(scores / "screening-scores.csv", index_col="site").loc[
        "deepdrid"
    ]
    for name in "sensitivity", "specificity":
        assert f"a {name} of {site[name]:.2f}" in readme
    assert len(re.findall(r"\b0\.\d{2,3}\b", readme)) == 8  # and no others
