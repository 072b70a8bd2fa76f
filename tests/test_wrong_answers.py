"""Ordinary slips that must not end in a wrong answer without a word."""

import json

import numpy as np
import pandas as pd
import pytest
from conftest import edit_labels

from medcl_nb import Learner, Results


def test_the_label_column_is_remembered(medcl, sites, tiny, tmp_path):
    model, out = tmp_path / "model", tmp_path / "scores"
    for site in sites:
        edit_labels(site, grade=lambda rows: (rows["label"] == "malignant") * 2)
    medcl("learn", model, sites[0], "--label-column", "grade", *tiny)
    assert "Classes: 0, 2." in medcl("learn", model, sites[1]).out
    medcl("evaluate", model, sites[2], "--all", "--out", out)
    assert set(Results.load(out).predictions["label"]) == {"0", "2"}

    other = ["learn", model, sites[2], "--label-column", "label"]
    assert "--new-class" in medcl(*other, status=2).err
    assert "benign" in medcl(*other, "--new-class", "benign").out


@pytest.fixture
def with_fields(sites, backbone):
    """A model of a site whose label follows `bleeds`, and that site's table."""
    random = np.random.default_rng(0)
    table = pd.read_csv(sites[0] / "labels.csv").drop(columns="patient")
    table = table.assign(
        bleeds=random.random(40) < 0.5, age=random.integers(20, 90, 40)
    )
    table["label"] = table["bleeds"].map({True: "ill", False: "well"})
    learner = Learner(backbone=backbone, pixels=32, text_columns="bleeds,age")
    return learner.learn(table, images=sites[0]), table


@pytest.mark.parametrize("yes, no", [("yes", "no"), ("Y", "N"), ("1", "0.0")])
def test_spellings_of_yes_and_no_are_one_value(with_fields, sites, yes, no):
    learner, table = with_fields
    respelt = table.assign(bleeds=table["bleeds"].map({True: yes, False: no}))
    expected = learner.predict(table, images=sites[0])
    assert learner.predict(respelt, images=sites[0]).equals(expected)
    assert (expected["prediction"] == table["label"]).mean() > 0.9


def test_a_value_unlike_any_in_training_is_named_and_referred(
    with_fields, sites, tmp_path
):
    learner, table = with_fields
    learner.export(tmp_path / "copy")
    asked = table[:3].assign(age=["650", "65", "NA"])
    found = Learner.load(tmp_path / "copy").predict(asked, images=sites[0])
    assert found["refer"][0] and "age 650" in found["reason"][0]
    assert not found["reason"][1:].str.contains("age").any()


def test_a_renamed_class_is_refused_by_its_field(medcl, sites, tiny, tmp_path):
    medcl("learn", tmp_path / "model", sites[0], *tiny)
    path = tmp_path / "model/model.json"
    path.write_text(path.read_text().replace("benign", "nevus"))
    said = medcl(
        "predict", path.parent, sites[0], "--out", tmp_path / "p.csv", status=2
    )
    assert "model.json" in said.err and "(classes:" in said.err


def test_no_command_sends_a_label_s_escape_codes(medcl, sites, tiny, tmp_path):
    edit_labels(sites[0], label=lambda rows: rows["label"] + "\x1b[2J\u202e")
    model, out = tmp_path / "model", ["--out", tmp_path / "out"]
    heard = [
        medcl("check", sites[0]),
        medcl("learn", model, sites[0], *tiny),
        medcl("calibrate", model, sites[0]),
        medcl("evaluate", model, sites[0], *out),
        medcl("evaluate", model, sites[1], "--out", tmp_path / "other", status=2),
    ]
    text = "".join(said.out + said.err for said in heard)
    assert "benign" in text and "\x1b" not in text and "\u202e" not in text
    assert "\x1b" in json.loads((model / "model.json").read_text())["classes"][0]


def test_the_report_lists_only_settings_that_were_used(sites, backbone):
    ridge = Learner(backbone=backbone, pixels=32).run(sites[:1]).info
    assert "lr" in ridge["settings"] and "balance" in ridge["used_settings"]
    assert {"lr", "epochs"}.isdisjoint(ridge["used_settings"])
