"""Kills, Ctrl-C, closed folders and other writers lose nothing and double nothing."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from medcl_nb import Learner
from medcl_nb.learning import folder


@pytest.fixture
def model(medcl, sites, tiny, tmp_path):
    for site in sites:
        medcl("learn", tmp_path / "model", site, *tiny)
    return tmp_path / "model"


def manifest(model):
    return json.loads((model / "model.json").read_text("utf-8"))


def at_commit(after):
    """Press Ctrl-C just before or after model.json is replaced."""
    rename = Path.replace

    def interrupted(source, target):
        if after or Path(target).name != "model.json":
            rename(source, target)
        if Path(target).name == "model.json":
            raise KeyboardInterrupt

    return mock.patch.object(Path, "replace", interrupted)


def test_the_advice_after_ctrl_c_never_removes_a_second_site(medcl, model):
    for after, advice, left in [(False, "command again", 3), (True, "not repeat", 2)]:
        with at_commit(after):
            said = medcl("rollback", model, status=130)
        assert advice in said.err and len(manifest(model)["sites"]) == left
        assert len(list(model.glob("private/state*"))) == left


def test_the_sums_that_a_killed_forget_leaves_go_at_the_next_command(medcl, model):
    sums = model / manifest(model)["files"]["sites.0"]
    with mock.patch.object(folder, "_tidy"):
        medcl("forget", model, "synthetic-clear")
    assert sums.exists()
    assert "no site" in medcl("forget", model, "synthetic-clear", status=2).err
    assert not sums.exists()


def test_a_forget_that_could_not_delete_the_sums_changes_nothing(medcl, model):
    before = manifest(model)
    with mock.patch.object(os, "access", lambda path, mode: "private" not in str(path)):
        said = medcl("forget", model, "synthetic-clear", status=2)
    assert "no permission" in said.err and manifest(model) == before


def test_a_closed_folder_is_named(medcl, tmp_path):
    denied = PermissionError(13, "Permission denied", "closed/model.json")
    with mock.patch.object(Path, "is_file", side_effect=denied):
        said = medcl("export", "closed", tmp_path / "copy", status=2)
    assert said.err == "error: closed/model.json: Permission denied.\n"


def test_prediction_reads_no_private_file_and_learning_does(medcl, model, sites):
    (model / manifest(model)["files"]["sites.1"]).write_bytes(b"damaged")
    medcl("predict", model, sites[0], "--out", model.parent / "p.csv")
    assert "is damaged" in medcl("forget", model, "synthetic-clear", status=2).err


def test_a_loaded_model_outlives_its_folder(model, sites):
    expected = Learner.load(model).rollback().predict(sites[0])
    learner = Learner.load(model)
    shutil.rmtree(model)
    assert learner.rollback().predict(sites[0]).equals(expected)
