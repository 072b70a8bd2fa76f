"""Every notebook runs from top to bottom, as under `nbdev-test`."""

from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import pytest
from fastcore.nbio import mk_cell, new_nb, write_nb
from nbdev.doclinks import nbglob

NBS = Path(__file__).parent.parent / "nbs"
NOTEBOOKS = [  # the experiments need parameters, and have tests of their own
    path
    for path in sorted(nbglob(NBS, as_path=True))
    if path.parent.name != "experiments"
]


@pytest.mark.parametrize(
    "path", NOTEBOOKS, ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_notebook(path, run_notebook):
    run_notebook(path)


@pytest.mark.parametrize("source", ["assert 1 == 2", "import os; os._exit(0)"])
def test_a_notebook_that_fails_or_dies_is_noticed(source, run_notebook, tmp_path):
    write_nb(
        new_nb([mk_cell("pass"), mk_cell(source), mk_cell("pass")]),
        tmp_path / "bad.ipynb",
    )
    with pytest.raises((pytest.fail.Exception, BrokenProcessPool)):
        run_notebook(tmp_path / "bad.ipynb")
