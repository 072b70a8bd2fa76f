"""Folders of format 1 open for good. Never regenerate tests/fixtures/format-1.

It holds a tiny random backbone, two synthetic images, a model of each
method after two synthetic sites, and the probabilities that they gave.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from medcl_nb import Learner, Results

FIXTURE = Path(__file__).parent / "fixtures/format-1"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())


@pytest.mark.parametrize("method", EXPECTED)
def test_it_predicts_learns_and_rolls_back(method, sites, tmp_path):
    folder = shutil.copytree(FIXTURE / method, tmp_path / "model")

    def load():
        return Learner.load(folder, backbone=FIXTURE / "backbone")

    def gives(learner, sites):
        table = learner.predict(FIXTURE / "images", precision="fp32")
        return np.allclose(table["p_benign"], EXPECTED[method][sites], atol=1e-4)

    assert gives(load(), "both") and gives(load().rollback(), "first")
    load().learn(sites[2], out=folder)
    assert not gives(load(), "both") and gives(load().rollback(), "both")


def test_results_open():
    saved = json.loads((FIXTURE / "results/results.json").read_text())
    results = Results.load(FIXTURE / "results")
    assert (results.faa, results.bwt) == pytest.approx((saved["faa"], saved["bwt"]))
