"""The commands, as a user types them."""

import csv
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from conftest import edit_labels
from PIL import Image

from medcl_nb import Learner, Results


def probabilities(path):
    return pd.read_csv(path).filter(regex="^p_")


@pytest.fixture
def predicted(medcl, tmp_path, sites):
    def predict(model, *flags):
        medcl("predict", model, sites[2], "--out", tmp_path / "p.csv", *flags)
        return probabilities(tmp_path / "p.csv")

    return predict


def test_a_run_writes_scores_that_follow_from_its_predictions(
    medcl, sites, tiny, tmp_path
):
    out = tmp_path / "run"
    flags = ["--method", "os-prompt", "--test-share", "0.3", "--limit", "12", *tiny]
    said = medcl("run", *sites, "--out", out, *flags)
    assert "majority guess" in said.out and "synthetic" in said.out
    results = json.loads((out / "results.json").read_text())
    table = pd.read_csv(out / "predictions.csv")
    assert (
        list(table)
        == "stage site image patient label prediction p_benign p_malignant".split()
    )
    right = (table["label"] == table["prediction"]).groupby(
        [table["stage"], table["site"]]
    )
    matrix = right.mean().unstack()[results["sites"]].to_numpy()
    assert np.allclose(results["accuracy"], matrix)
    assert results["faa"] == pytest.approx(matrix[-1].mean())
    assert [stage["images"] for stage in results["training"]] == [12, 12, 12]
    assert results["total_gmacs"] > 3 * 2 * 12 * results["gmacs"] > 0

    medcl("evaluate", out / "model", *sites, "--out", tmp_path / "evaluation")
    assert np.allclose(Results.load(tmp_path / "evaluation").accuracy, matrix[-1:])

    before = (out / "results.json").read_bytes()
    said = medcl("run", *sites, "--out", out, *flags, "--seed", "1", status=2)
    assert "another run (seed was 0)" in said.err
    medcl("evaluate", out / "model", *sites, "--out", out, status=2)
    assert (out / "results.json").read_bytes() == before


def test_row_order_and_file_names_change_nothing(
    medcl, sites, tiny, tmp_path, predicted
):
    medcl("learn", tmp_path / "one", sites[0], "--method", "uniprompt", *tiny)
    for path in list((sites[0] / "images").iterdir()):
        path.rename(path.with_name(path.name.replace("case", "photo")))
    edit_labels(
        sites[0],
        lambda rows: rows[::-1].assign(
            image=rows["image"].str.replace("case", "photo")
        ),
    )
    medcl("learn", tmp_path / "two", sites[0], "--method", "uniprompt", *tiny)
    assert predicted(tmp_path / "one").equals(predicted(tmp_path / "two"))


def test_pooled_reordered_and_forgetful_ridge_agree(
    medcl, sites, tiny, tmp_path, predicted
):
    a, b, c = sites
    edit_labels(c, lambda rows: rows.replace("benign", "other"))
    tables = [pd.read_csv(site / "labels.csv") for site in (a, b)]
    for site, table in zip((a, b), tables, strict=True):
        table["image"] = site.name + "/" + table["image"]
    pd.concat(tables).to_csv(a.parent / "pooled.csv", index=False)
    for name, order in {
        "pooled": [a.parent / "pooled.csv"],
        "ba": [b, a],
        "cab": [c, a, b],
    }.items():
        for site in order:
            medcl("learn", tmp_path / name, site, "--method", "ridge", *tiny)
    assert "p_other" in predicted(tmp_path / "cab")
    assert len(list(tmp_path.glob("cab/private/state*"))) == 3
    medcl("forget", tmp_path / "cab", c.name)
    assert len(list(tmp_path.glob("cab/private/state*"))) == 2
    assert c.name not in Learner.load(tmp_path / "cab").sites
    expected = predicted(tmp_path / "pooled")
    for name in ("ba", "cab"):  # fp32 features can differ in the last bit by batch
        pd.testing.assert_frame_equal(
            predicted(tmp_path / name), expected, atol=1e-5, rtol=0
        )


def test_a_model_s_life(medcl, sites, tiny, tmp_path, predicted, backbone):
    model, (a, b, c) = tmp_path / "model", sites
    medcl("learn", model, a, "--method", "sequential", *tiny)
    after_a = predicted(model)
    assert "--again" in medcl("learn", model, a, status=2).err
    assert "epochs=2" in medcl("learn", model, b, "--epochs", "3", status=2).err
    assert "sequential" in medcl("learn", model, b, "--method", "ridge", status=2).err

    edit_labels(b, lambda rows: rows.replace("malignant", "malignent"))
    assert "misspelling of 'malignant'" in medcl("learn", model, b, status=2).err
    assert "new class" in medcl("learn", model, b, "--new-class", "malignent").err
    medcl("export", model, tmp_path / "copy")
    assert str(tmp_path.parent) not in (tmp_path / "copy/model.json").read_text()
    moved = shutil.copytree(backbone, tmp_path / "moved")
    assert predicted(tmp_path / "copy", "--backbone", moved).equals(predicted(model))

    medcl("learn", model, c)
    medcl("rollback", model)
    assert predicted(model).equals(predicted(tmp_path / "copy"))
    assert not predicted(model).equals(after_a)
    assert "no earlier model" in medcl("rollback", model, status=2).err


@pytest.mark.parametrize("method", ["ridge", "uniprompt"])
def test_no_id_or_file_name_enters_the_model(medcl, sites, tiny, tmp_path, method):
    medcl(
        "run",
        *sites[:2],
        "--out",
        tmp_path / "run",
        "--method",
        method,
        "--test-share",
        "0.3",
        *tiny,
    )
    files = [path for path in (tmp_path / "run/model").rglob("*") if path.is_file()]
    assert {path.suffix for path in files if path.name != ".lock"} == {
        ".json",
        ".safetensors",
    }
    for path in files:
        for secret in ("patient-", "case-", "labels.csv", str(sites[0].parent)):
            assert secret.encode() not in path.read_bytes(), path


def test_bad_data_is_named_before_any_training(medcl, sites, tiny, tmp_path):
    path = sites[2] / "images/case-2-0003.png"
    path.write_bytes(path.read_bytes()[:-200])
    said = medcl("run", *sites, "--out", tmp_path / "run", *tiny, status=2)
    assert "case-2-0003.png" in said.err and "row 5" in said.err
    assert not (tmp_path / "run").exists()
    reports = json.loads(medcl("check", *sites, "--json", status=2).out)
    errors = [
        p for report in reports for p in report["problems"] if p["severity"] == "error"
    ]
    assert [problem["row"] for problem in errors] == [5]

    edit_labels(sites[0], lambda rows: rows.assign(label="benign"))
    said = medcl("learn", tmp_path / "model", sites[0], *tiny, status=2)
    assert "--allow-one-class" in said.err
    medcl("learn", tmp_path / "model", sites[0], "--allow-one-class", *tiny)


def test_a_site_of_ten_images_is_enough(medcl, sites, tiny, tmp_path, predicted):
    edit_labels(sites[0], lambda rows: rows[:10])
    for method in ("ridge", "uniprompt"):
        said = medcl("learn", tmp_path / method, sites[0], "--method", method, *tiny)
        assert "under ten training images" in said.err
        assert np.allclose(predicted(tmp_path / method).sum(axis=1), 1)


def test_predict_goes_on_and_writes_no_formula(
    medcl, sites, tiny, tmp_path, monkeypatch
):
    edit_labels(sites[0], lambda rows: rows.replace("benign", "=1+1"))
    medcl("learn", tmp_path / "model", sites[0], *tiny)
    monkeypatch.chdir(tmp_path)
    picture = Image.open(sites[0] / "images/case-0-0000.png")
    turned = Image.Exif()
    turned[0x0112] = 6
    picture.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=turned)
    picture.convert("RGBA").save("@a.tiff")
    picture.save("=b.bmp")
    picture.save("c.webp", lossless=True)
    (tmp_path / "broken.jpg").write_text("no picture")
    names = ["turned.png", "broken.jpg", "@a.tiff", "=b.bmp", "gone.png", "c.webp"]
    assert (
        "2 failed" in medcl("predict", "model", *names, "--out", "p.csv", status=3).err
    )
    with open("p.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["image"].lstrip("'") for row in rows] == names
    assert [row["status"] == "ok" for row in rows] == [
        True,
        False,
        True,
        True,
        False,
        True,
    ]
    assert not [
        cell for row in rows for cell in row.values() if cell.startswith(("=", "@"))
    ]
    assert np.ptp(probabilities("p.csv").dropna().to_numpy(), axis=0).max() < 1e-5


def test_a_named_cache_lasts_and_changes_no_result(
    medcl, sites, tiny, tmp_path, predicted
):
    medcl("learn", tmp_path / "plain", sites[0], *tiny)
    for name in ("cold", "warm"):
        medcl("learn", tmp_path / name, sites[0], "--cache", tmp_path / "cache", *tiny)
        assert predicted(tmp_path / name).equals(predicted(tmp_path / "plain"))
    assert (tmp_path / "cache/medcl-cache.sqlite").stat().st_size > 30 * 32 * 32 * 3


OWN_METHOD = """
from medcl_nb.methods.sequential import Sequential

class Mine(Sequential):
    def __init__(self, backbone, depth: int = 1):
        super().__init__(backbone, trained_blocks=depth)
"""


def test_an_own_method_is_never_imported_from_a_folder(
    medcl, sites, tiny, tmp_path, monkeypatch, predicted
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_method.py").write_text(OWN_METHOD)
    medcl(
        "learn",
        "model",
        sites[0],
        "--method",
        "my_method:Mine",
        "--set",
        "depth=3",
        *tiny,
    )
    assert (
        "module:Class"
        in medcl("predict", "model", sites[1], "--out", "p.csv", status=2).err
    )
    assert len(predicted("model", "--method", "my_method:Mine")) == 40
    assert len(Learner.load("model", "my_method:Mine").method.blocks) == 3


def test_compare_writes_its_tables(medcl, sites, tiny, tmp_path):
    out = tmp_path / "comparison"
    flags = ["--methods", "uniprompt,ridge", "--seeds", "2", "--test-share", "0.3"]
    medcl("compare", *sites[:2], "--out", out, *flags, *tiny)
    table = pd.read_csv(out / "table.csv").set_index("method")
    seeds = [Results.load(folder) for folder in sorted(out.glob("uniprompt/*"))]
    assert [results.settings["seed"] for results in seeds] == [0, 1]
    assert table["faa"]["uniprompt"] == pytest.approx(
        np.mean([r.faa for r in seeds]), abs=1e-3
    )
    assert all(
        (out / name).stat().st_size for name in ("table.md", "table.tex", "report.html")
    )


def test_an_experiment_passes_on_the_user_s_error(medcl, tmp_path):
    flags = ["--out", tmp_path / "out", "-p"]
    said = medcl("experiment", "continual", *flags, "methd", "ridge", status=2)
    assert "Did you mean 'method'?" in said.err
    said = medcl("experiment", "continual", *flags, "method", "rigde", status=2)
    assert "Did you mean 'ridge'?" in said.err
