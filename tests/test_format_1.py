"""Folders of format 1 open for good. Never regenerate tests/fixtures/format-1.

It holds a tiny random backbone, two synthetic images, a model of each
method after two synthetic sites, and the probabilities that they gave.

`models/` has calibrated, exported and federated models, and some with clinical
fields, all learned from the synthetic `sites/`. `unfinished/` has interrupted
jobs; the keys in its federations were made for these tests and protect nothing.
`answers/` has what the first release said to `sites/cases.csv` with each model,
and with each job once it had finished it.
"""

import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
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


NORTH, SOUTH, WEST = (FIXTURE / "sites" / name for name in ("north", "south", "west"))
TINY = ["--backbone", FIXTURE / "backbone", "--pixels", 32, "--epochs", 2]


def open_stored(folder):
    places = {"backbone": FIXTURE / "backbone"}
    if json.loads((folder / "model.json").read_text("utf-8")).get("text_backbone"):
        places["text_backbone"] = FIXTURE / "text-backbone"
    return Learner.load(folder, **places)


def assert_as_stored(table, name):
    """The stored columns are the same. Of a reason, the stored words remain."""
    then = pd.read_csv(FIXTURE / "answers" / f"{name}.csv")
    now = pd.read_csv(io.StringIO(table.to_csv(index=False)))[then.columns]
    if "reason" in then:
        reasons = (one.pop("reason").astype("string").fillna("") for one in (then, now))
        for old, new in zip(*reasons, strict=True):
            assert old in new
    pd.testing.assert_frame_equal(now, then, atol=2e-4, check_dtype=False)


def assert_answers(folder, name):
    cases = FIXTURE / "sites/cases.csv"
    assert_as_stored(open_stored(folder).predict(cases, precision="fp32"), name)


@pytest.mark.parametrize("name", sorted(os.listdir(FIXTURE / "models")))
def test_it_gives_the_same_answers(name, tmp_path):
    assert_answers(shutil.copytree(FIXTURE / "models" / name, tmp_path / name), name)


def test_fields_are_read_alike_after_a_further_site(tmp_path):
    name = "ridge-fields"
    folder = shutil.copytree(FIXTURE / "models" / name, tmp_path / "model")
    open_stored(folder).learn(NORTH, out=folder)
    open_stored(folder).forget("north").save(folder)
    open_stored(folder).export(tmp_path / "exported")
    table = open_stored(tmp_path / "exported").predict(FIXTURE / "sites/cases.csv")
    then = pd.read_csv(FIXTURE / "answers" / f"{name}.csv")
    np.testing.assert_allclose(table["p_benign"], then["p_benign"], atol=2e-4)


@pytest.mark.parametrize(
    "command, words, model",
    [
        ("run", [SOUTH, WEST, "--method", "uniprompt"], "model"),
        (
            "federate",
            ["--centre", f"{SOUTH},{WEST}", "--centre", NORTH]
            + ["--method", "fedavg", "--set", "rounds=2"],
            "centre-1",
        ),
    ],
)
def test_an_interrupted_job_ends_as_it_did(command, words, model, medcl, tmp_path):
    out = shutil.copytree(FIXTURE / "unfinished" / command, tmp_path / "out")
    medcl(command, *words, *TINY, "--test-share", 0.3, "--out", out)
    assert_answers(out / model, command)
    assert_as_stored(pd.read_csv(out / "predictions.csv"), f"{command}-tested")
