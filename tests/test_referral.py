"""Calibration, referral and explanations, as a user types them."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from conftest import edit_labels
from PIL import Image

from medcl_nb import InputError, Learner, Results, RiskSlider
from medcl_nb.data.phantoms import write_phantom_sites


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory):
    """Three sites with a column `Sex`, and a tenth of their labels flipped."""
    sites = write_phantom_sites(tmp_path_factory.mktemp("hospitals"), 120, size=32)
    other = {"benign": "malignant", "malignant": "benign"}
    for site in sites:
        table = pd.read_csv(site / "labels.csv")
        table.loc[::10, "label"] = table["label"][::10].map(other)
        table["Sex"] = ["<f>", "<f>", "m", "m", "m", "m"] * 20
        table.to_csv(site / "labels.csv", index=False)
    return sites


@pytest.fixture(scope="module")
def learned(hospitals, backbone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("learned") / "model"
    learner = Learner("ridge", backbone=backbone, pixels=32)
    learner.learn(hospitals[0], test_share=0.3, out=folder)
    return folder


@pytest.fixture
def model(learned, tmp_path):
    return shutil.copytree(learned, tmp_path / "model")


@pytest.fixture
def predict(medcl, tmp_path):
    def run(model, *inputs, status=0):
        out = tmp_path / "p.csv"
        said = medcl("predict", model, *inputs, "--out", out, status=status)
        return pd.read_csv(out, dtype=str, keep_default_na=False), said.err

    return run


def test_a_hospital_calibrates_an_export_that_it_did_not_train(
    medcl, model, hospitals, predict, tmp_path
):
    new, export = hospitals[1], tmp_path / "export"
    medcl("export", model, export)
    table, heard = predict(export, new)
    assert "not calibrated" in heard and "unlike every site" in heard
    assert "False" not in set(table["refer"])

    said = medcl("calibrate", export, new, "--risk", "0.2")
    assert "on 120 images" in said.out and "at most 20%" in said.out
    table, heard = predict(export, new / "labels.csv")
    assert "risk 0.2" in heard and "unlike" not in heard
    referred = table["refer"] == "True"
    assert 0 < referred.mean() < 1 and (table["reason"][referred] != "").all()
    labels = pd.read_csv(new / "labels.csv")["label"]
    missed = ~referred & (table["prediction"] != labels)
    assert missed.groupby(labels).mean().max() <= 0.25
    for path in export.iterdir():
        assert b"case-1" not in path.read_bytes()
        assert b"patient-1" not in path.read_bytes()


def test_calibrations_are_kept_per_site_and_go_stale(medcl, model, hospitals, predict):
    a, b, c = hospitals
    image = a / "images/case-0-0000.png"
    tested = len(Learner.load(model).evaluate(a).predictions)
    learned = len(pd.read_csv(a / "labels.csv")) - tested
    said = medcl("calibrate", model, a, "--risk", "0.01")
    assert f"on {learned} images" in said.out and "Too few patients" in said.out
    medcl("calibrate", model, b, "--risk", "0.3")
    assert f"those of {b.name}" in predict(model, image)[1]
    own, _ = predict(model, image, "--site", a.name)
    assert own["refer"][0] == "True" and "too few" in own["reason"][0]

    medcl("learn", model, c)
    table, heard = predict(model, image, "--site", a.name)
    assert "is stale" in heard and "Referring" not in heard
    assert list(table.loc[0, ["refer", "reason"]]) == ["", "the calibration is stale"]
    assert "not calibrated for" in predict(model, image, "--site", c.name)[1]
    medcl("rollback", model)
    assert predict(model, image, "--site", a.name)[0].equals(own)


def test_a_trained_method_refers_foreign_input_and_explains(
    medcl, hospitals, tiny, predict, tmp_path
):
    model, site, out = tmp_path / "model", hospitals[0], tmp_path / "why"
    medcl("learn", model, site, "--method", "uniprompt", "--limit", "48", *tiny)
    Image.new("RGB", (50, 40), "black").save(tmp_path / "blank.png")
    Image.effect_mandelbrot((50, 40), (-2, -1, 1, 1), 30).save(tmp_path / "other.png")
    (tmp_path / "broken.png").write_text("an upload that failed")
    inputs = [tmp_path / f"{name}.png" for name in ("blank", "other", "broken")]
    inputs.append(site / "images/case-0-0002.png")
    table, _ = predict(model, *inputs, status=3)
    assert list(table["refer"]) == ["True", "True", "", ""]
    assert "blank" in table["reason"][0] and "unlike" in table["reason"][1]

    medcl("calibrate", model, hospitals[2])
    said = medcl("explain", model, *inputs, "--out", out, "--grid", "3", status=3)
    assert "3 of 4 images explained" in said.out
    page = (out / "explanations.html").read_text("utf-8")
    assert "foreign: the image is blank" in page and "No answer" in page
    assert page.count("<img") == len(list(out.glob("*.png"))) == 3
    regions = pd.read_csv(out / "region-influence.csv")
    assert regions.groupby("case").size().to_dict() == {1: 9, 2: 9, 4: 9}
    assert np.allclose(regions["on_benign"], -regions["on_malignant"])
    largest = regions["on_benign"].abs().groupby(regions["case"]).max()
    assert largest[1] < 1e-6 < largest[4]  # a blank frame has nothing to remove


def test_the_report_counts_referrals_and_scores_by_a_column(
    medcl, model, hospitals, tmp_path
):
    site, out = hospitals[1], tmp_path / "scores"
    medcl("calibrate", model, site, "--risk", "0.2")
    medcl("evaluate", model, site, "--all", "--by", "sex", "--out", out)
    cases, results = pd.read_csv(out / "predictions.csv"), Results.load(out)
    right = (cases["label"] == cases["prediction"]).groupby(cases["by_sex"]).mean()
    groups = results.by_group.set_index("group")
    assert groups["accuracy"].to_dict() == pytest.approx(right.to_dict())
    assert groups["images"].to_dict() == {"<f>": 40, "m": 80}
    page = (out / "report.html").read_text("utf-8")
    assert f"referred {cases['refer'].mean():.1%}" in page and "&lt;f&gt;" in page
    assert "cannot test it" in page and f"{results.auroc:.3f}" in page
    assert "a physician decides" in RiskSlider(out).text.value


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("calibrate MODEL SITE --risk 10", "such as 0.1"),
        ("calibrate MODEL SITE --risk nan", "such as 0.1"),
        ("calibrate MODEL SITE --split-seed 5", "another split"),
        ("calibrate MODEL NEW --labels benign=x,malignant=y", "Map them"),
        ("calibrate OUT SITE", "model.json"),
        ("predict MODEL SITE --site synthetic-claer --out CSV", "synthetic-clear"),
        ("explain MODEL SITE --grid 100 --out OUT", "3 to 32"),
        ("evaluate MODEL SITE --by Sexe --out OUT", "Did you mean 'Sex'"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(
    medcl, model, hospitals, tmp_path, words, cause
):
    names = {"MODEL": model, "SITE": hospitals[0], "NEW": hospitals[1]}
    names |= {"OUT": tmp_path / "out", "CSV": tmp_path / "p.csv"}
    before = (model / "model.json").read_bytes()
    said = medcl(*(names.get(word, word) for word in words.split()), status=2)
    assert cause in said.err and (model / "model.json").read_bytes() == before


@pytest.mark.parametrize(
    "damage",
    [
        {"temperature": 0},
        {"temperature": float("inf")},
        {"thresholds": [0.5]},
        {"thresholds": ["a", "b"]},
        {"patients": [None, 3]},
        {"classes": ["benign", "scar"]},
        {"classes": ["benign", "benign"]},
    ],
    ids=str,
)
def test_a_damaged_calibration_is_refused(medcl, model, hospitals, tmp_path, damage):
    medcl("calibrate", model, hospitals[0])
    manifest = json.loads((model / "model.json").read_text("utf-8"))
    (saved,) = manifest["calibrations"]
    (saved if "classes" in damage else saved["rule"]).update(damage)
    (model / "model.json").write_text(json.dumps(manifest))
    said = medcl("predict", model, hospitals[0], "--out", tmp_path / "p.csv", status=2)
    assert "damaged" in said.err


def test_a_case_without_the_calibrated_fields_is_referred(
    hospitals, backbone, tmp_path
):
    a, b = (shutil.copytree(site, tmp_path / site.name) for site in hospitals[:2])
    for site in a, b:
        edit_labels(site, bleeds=lambda rows: rows["label"] == "malignant")
    edit_labels(b, lambda rows: rows.assign(**rows[["Sex", "bleeds"]][1:]))  # one blank
    learner = Learner(backbone=backbone, pixels=32, text_columns="Sex,bleeds").learn(a)
    assert learner.calibrate(b, risk=0.2).fields == ("Sex", "bleeds")
    assert learner.predict(b / "images")["reason"].str.contains("image only").all()
    edit_labels(b, bleeds="")
    assert learner.predict(b / "labels.csv")["reason"][1:].str.contains("bleeds").all()


def test_a_calibration_elsewhere_neither_flatters_nor_stays(model, hospitals, tmp_path):
    own, new = shutil.copytree(hospitals[0], tmp_path / hospitals[0].name), hospitals[1]
    Image.new("RGB", (32, 32)).save(own / "images/case-0-0000.png")
    learner = Learner.load(model)
    learner.calibrate(new)
    assert "These very cases" in learner.evaluate(new).info["notes"][0]

    results = learner.evaluate(own, all=True, by="Sex")
    assert results.predictions["refer"][0] and results.by_group["referred"].isna().all()
    with pytest.raises(InputError, match="Did you mean 'malignant'"):
        learner.explain(new / "images/case-1-0000.png", grid=3)[0].plot("Malignant")
    assert not learner.forget(new.name).calibrations
