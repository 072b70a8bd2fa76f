"""From a folder to one decision per patient."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from conftest import edit_labels
from PIL import Image

from medcl_nb import Learner, federate
from medcl_nb.data.phantoms import write_phantom_sites

ASKED = {"positive": "malignant", "sensitivity": 0.9, "per": "patient"}


@pytest.fixture(scope="module")
def clinics(tmp_path_factory):
    """Two draws of one camera. Malignant lesions are reddened, for a tiny encoder."""
    root, found = tmp_path_factory.mktemp("clinics"), []
    for seed, name in enumerate(["old", "new"]):
        site = write_phantom_sites(root / name, images=120, size=40, seed=seed)[0]
        for row in pd.read_csv(site / "labels.csv").itertuples():
            if row.label == "malignant":
                pixels = np.array(Image.open(site / row.image))
                pixels[12:28, 12:28, 0] += 25
                Image.fromarray(pixels).save(site / row.image)
        found.append(site.rename(root / f"{name}-clinic"))
    return found


@pytest.fixture(scope="module")
def calibrated(clinics, backbone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrated") / "model"
    learner = Learner(backbone=backbone, pixels=32).learn(clinics[0], out=folder)
    learner.calibrate(clinics[0], out=folder, **ASKED)
    return folder


@pytest.fixture
def model(calibrated, tmp_path):
    return shutil.copytree(calibrated, tmp_path / "model")


def test_three_commands_give_one_decision_per_patient(medcl, clinics, tiny, tmp_path):
    model, out = tmp_path / "model", tmp_path / "decisions.csv"
    medcl("learn", model, clinics[0], *tiny)
    flags = "--positive Malignant --sensitivity 0.9 --per patient".split()
    promise = medcl("calibrate", model, clinics[0], *flags).out
    assert "at least 90%" in promise and "approximate" in promise
    for _ in range(2):  # its own table may be replaced
        said = medcl("predict", model, clinics[1], "--per", "patient", "--out", out)
    assert "60 of 60 patients" in said.out
    table = pd.read_csv(out).set_index("patient")
    truth = pd.read_csv(clinics[1] / "labels.csv").groupby("patient")["label"].max()
    assert (table["images"] == 2).all()
    shares = pd.crosstab(truth, table["decision"], normalize="index")
    assert shares["negative"]["malignant"] < 0.25 and shares["negative"]["benign"] > 0.6


def test_the_decision_follows_the_stored_threshold(model, clinics):
    learner = Learner.load(model)
    point = learner.calibrations["old-clinic"].point
    images = learner.predict(clinics[1] / "labels.csv")
    patients = learner.predict(clinics[1], per="patient").set_index("patient")
    for per, table in ("image", images), ("patient", patients):
        decided = table[table["decision"] != "review"]
        above = decided["screening_score"] >= point.threshold(per)
        assert len(decided) > 0.8 * len(table)
        assert above.equals(decided["decision"] == "positive")
    means = images.groupby("patient")["p_malignant"].mean()
    assert np.allclose(patients["p_malignant"], means[patients.index])


def test_an_unreadable_or_blank_image_never_makes_a_patient_negative(
    model, clinics, tmp_path
):
    site, learner = shutil.copytree(clinics[1], tmp_path / "site"), Learner.load(model)
    before = learner.predict(site, per="patient").set_index("patient")["decision"]
    cleared = list(before.index[before == "negative"][:3])
    images = pd.read_csv(site / "labels.csv").groupby("patient")["image"].first()
    broken, missing, blank = (site / images[patient] for patient in cleared)
    broken.write_text("no picture")
    missing.unlink()
    Image.new("RGB", (40, 40)).save(blank)
    after = learner.predict(site, per="patient").set_index("patient")
    assert "negative" not in set(after["decision"][cleared])
    assert after["refer"][cleared].all()
    assert after["decision"].drop(cleared).equals(before.drop(cleared))


def test_a_stale_point_sends_all_to_review_and_keeps_its_question(
    model, clinics, sites
):
    learner = Learner.load(model).learn(sites[1])
    assert set(learner.predict(clinics[1])["decision"]) == {"review"}
    point = learner.calibrate(clinics[0]).point
    assert (point.question.per, point.sensitivity) == ("patient", 0.9)
    assert "negative" in set(learner.predict(clinics[1])["decision"])


def test_calibration_leaves_the_test_split_for_testing(medcl, model, clinics, tmp_path):
    out = tmp_path / "scores"
    said = medcl("evaluate", model, clinics[0], "--missed", "--out", out)
    medcl("card", model, "--results", out, "--out", tmp_path / "card.html")
    assert "old-clinic" in (tmp_path / "card.html").read_text("utf-8")
    assert (out / "missed.html").exists()
    assert "cannot test it" not in said.err
    assert "Screening at old-clinic: sensitivity" in said.out
    saved = json.loads((tmp_path / "scores/results.json").read_text())
    assert saved["question"]["per"] == "patient"
    assert {"auroc", "sensitivity", "specificity", "ppv", "npv", "intervals"} <= set(
        saved["screening"]["old-clinic"]
    )


def test_a_federated_model_screens_too(clinics, sites, backbone, tmp_path):
    centres = [[clinics[0]], [sites[1]]]
    federate(centres, out=tmp_path, backbone=backbone, pixels=32, test_share=0.45)
    learner = Learner.load(tmp_path / "centre-1")
    assert not learner.calibrate(clinics[0], **ASKED).left_out
    decisions = learner.predict(clinics[1], per="patient")["decision"]
    assert len(decisions) == 60 and {"positive", "negative"} <= set(decisions)


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--positive malignat", "Did you mean 'malignant'"),
        ("--positive benign,malignant", "some but not all"),
        ("--sensitivity 90", "such as 0.9"),
        ("--sensitivity 0.99", "needs 99 positive patients"),
        ("--risk malignant=2", "such as 0.1"),
        ("--risk often", "such as 0.1, not 'often'"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(medcl, model, clinics, flags, cause):
    before = (model / "model.json").read_bytes()
    assert cause in medcl("calibrate", model, clinics[0], *flags.split(), status=2).err
    assert (model / "model.json").read_bytes() == before


def test_answers_per_patient_need_every_patient(medcl, model, clinics, tmp_path):
    site = shutil.copytree(clinics[1], tmp_path / "site")
    edit_labels(site, patient=lambda rows: rows["patient"].mask(rows.index == 4))
    for words in ["calibrate"], ["predict", "--out", tmp_path / "p.csv"]:
        said = medcl(words[0], model, site, "--per", "patient", *words[1:], status=2)
        assert "row 6" in said.err and "--patient-column" in said.err


def test_each_class_can_have_its_own_risk(medcl, model, clinics):
    said = medcl("calibrate", model, clinics[0], "--risk", "benign=0.3,malignant=0.05")
    assert "30% (malignant 5%)" in said.out
    risks = Learner.load(model).calibrations["old-clinic"].risks
    assert risks == {"benign": 0.3, "malignant": 0.05}
