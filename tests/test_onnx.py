"""An ONNX export answers as its source: through `predict`, and by its graph alone."""

import json
import subprocess
import sys
from unittest import mock

import nibabel
import numpy as np
import onnx
import pandas as pd
import pytest
from PIL import Image, ImageFilter

from medcl_nb import InputError, Learner, OnnxModel
from medcl_nb.data.phantoms import write_phantom_cases
from medcl_nb.data.preprocessing import read_case
from medcl_nb.data.volume_phantoms import write_phantom_volumes
from medcl_nb.learning import onnx_graph
from medcl_nb.learning.onnx_file import open_session
from medcl_nb.models.checkpoints import write_tiny_checkpoint

GRADES = "naevus,keratosis,melanoma,carcinoma"


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    """Tracing takes its time for each block."""
    return write_tiny_checkpoint(tmp_path_factory.mktemp("tiny"), num_hidden_layers=2)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return write_phantom_cases(tmp_path_factory.mktemp("site"), images=96, size=40)


@pytest.fixture(scope="module")
def files(site, tmp_path_factory):
    """Usual images, then a blank, a foreign, a blurred and a dark one."""
    folder, usual = tmp_path_factory.mktemp("files"), sorted(site.glob("images/*"))[:16]
    first = Image.open(usual[0])
    noise = np.random.default_rng(0).integers(0, 256, (40, 40, 3), dtype=np.uint8)
    odd = [
        Image.new("RGB", (40, 40), "grey"),
        Image.fromarray(noise),
        first.filter(ImageFilter.GaussianBlur(2)),
        first.point(lambda level: level // 5),
    ]
    for number, image in enumerate(odd):
        image.save(folder / f"odd-{number}.png")
    return [*usual, *sorted(folder.iterdir())]


@pytest.fixture(scope="module")
def screening(site, backbone, tmp_path_factory):
    """A calibrated model with an operating point, and its export."""
    folder = tmp_path_factory.mktemp("screening")
    learner = Learner(backbone=backbone, pixels=32, grades=GRADES).learn(site)
    learner.calibrate(site, 0.6, positive="melanoma,carcinoma", sensitivity=0.8)
    learner.export(folder, onnx=True)
    return learner, folder


def same_rows(learner, folder, inputs, **options):
    rows = learner.predict(inputs, **options)
    found = OnnxModel.load(folder).predict(inputs, **options)
    pd.testing.assert_frame_equal(found, rows, atol=1e-4)
    return rows


def graph_alone(folder, files):
    model = OnnxModel.load(folder)
    pixels = np.stack([read_case(str(file), model.preprocessing) for file in files])
    return model.outputs(pixels, pd.DataFrame()), np.array(sorted(model.classes))


def test_predict_gives_the_same_rows(screening, site, files):
    rows = same_rows(*screening, [*files, site / "labels.csv", "lost.png"])
    assert rows["status"].iloc[-1] != "ok"
    assert same_rows(*screening, site, per="patient", batch_size=5)["images"].max() == 2


def test_the_graph_alone_decides_as_the_model(screening, files):
    learner, folder = screening
    rows, (found, classes) = learner.predict(files), graph_alone(folder, files)
    assert set(rows["decision"]) == set(onnx_graph.DECISIONS)
    assert set(rows["refer"]) == {True, False}
    shown = rows[[f"p_{name}" for name in classes]].to_numpy()
    assert found["probabilities"] == pytest.approx(shown, abs=1e-4)
    assert list(classes[found["prediction"]]) == list(rows["prediction"])
    assert list(found["refer"]) == list(rows["refer"])
    decisions = np.take(onnx_graph.DECISIONS, found["decision"])
    assert list(decisions) == list(rows["decision"])
    assert list(found["screening_score"]) == pytest.approx(
        list(rows["screening_score"]), abs=1e-4
    )
    foreign = rows["reason"].str.contains("foreign")
    assert list(found["foreign_score"] > 1) == list(foreign)


def test_the_file_holds_no_path_and_no_sums(screening, backbone):
    learner, folder = screening
    content = (folder / "model.onnx").read_bytes()
    sums = learner.method.sites[0].cross.numpy()
    assert learner.method.weights.numpy().tobytes() in content
    assert sums[:2].tobytes() not in content
    assert str(backbone).encode() not in content and b"site-packages" not in content
    about = open_session(content).get_modelmeta().custom_metadata_map
    assert json.loads(about["classes"]) == learner.classes
    onnx.checker.check_model(content)


def test_the_command_imports_no_torch(screening, files, tmp_path):
    words = ["predict", screening[1], files[0], "--out", tmp_path / "rows.csv"]
    script = (
        "import sys; from medcl_nb.apps.cli import main; "
        "sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, *words], check=True)
    assert list(pd.read_csv(tmp_path / "rows.csv")["status"]) == ["ok"]


@pytest.mark.parametrize(
    "chosen",
    [
        {
            "method": "uniprompt",
            "epochs": 1,
            "limit": 24,
            "prompted_blocks": 2,
            "glance": 16,
        },
        {"text_columns": "itch,age,region", "thin_after": 1, "width": 50},
        {"epsilon": 8, "width": 16},
    ],
)
def test_other_models(chosen, site, backbone, tmp_path):
    learner = Learner(backbone=backbone, pixels=32, **chosen).learn(site)
    learner.export(tmp_path, onnx=True)
    table = pd.read_csv(site / "labels.csv", dtype=str)[:6]
    table.loc[0, ["itch", "age", "region"]] = ""
    if "text_columns" in chosen:
        table.loc[1, "image"] = ""
    same_rows(learner, tmp_path, table, images=site)


def test_a_wrong_graph_is_not_written(screening, tmp_path):
    uncalibrated = mock.patch.object(
        onnx_graph, "_calibrated", lambda logits, _: (logits.softmax(1), logits > 0)
    )
    with uncalibrated, pytest.raises(InputError, match="its probabilities differ"):
        screening[0].export(tmp_path, onnx=True)
    assert not (tmp_path / "model.onnx").exists()


def test_refusals(screening, files, site, medcl, tmp_path):
    learner, folder = screening
    predict = files[0], "--out", tmp_path / "rows.csv"
    learner.save(tmp_path / "model")
    (tmp_path / "model.onnx").write_bytes((folder / "model.onnx").read_bytes()[:999])
    for words, cause in [
        (["predict", tmp_path, *predict], "is damaged"),
        (["predict", folder / "model.onnx", *predict], "Give the folder"),
        (["predict", folder, *predict, "--precision", "bf16"], "must be fp32"),
        (["predict", folder, *predict, "--cache", tmp_path], "Leave out cache"),
        (["calibrate", folder, site], "is an ONNX export"),
        (["export", tmp_path / "model", folder], "holds an ONNX export"),
        (["export", tmp_path / "model", tmp_path, "--onnx"], "would be replaced"),
        (["export", tmp_path / "model", tmp_path / "model", "--onnx"], "holds a model"),
    ]:
        assert cause in medcl(*words, status=2).err


def test_findings(site, files, backbone, tmp_path):
    table = pd.read_csv(site / "labels.csv")
    table["label"] += np.where(
        table["label"].isin(["melanoma", "carcinoma"]), "|Any", ""
    )
    learner = Learner(backbone=backbone, pixels=32)
    learner.learn(table, images=site, separator="|")
    learner.calibrate(table, images=site, positive="Any,naevus", sensitivity=0.8)
    learner.export(tmp_path, onnx=True)
    rows = same_rows(learner, tmp_path, files)
    found, classes = graph_alone(tmp_path, files)
    said = ["|".join(classes[row]) or "No Finding" for row in found["prediction"]]
    assert said == list(rows["prediction"])
    decisions = np.take(onnx_graph.DECISIONS, found["decision"][:, 0])
    assert list(decisions) == list(rows["decision_Any"])
    assert set(found["decision"][:, 1]) == {-1}


def test_masks_of_volumes(backbone, tmp_path):
    north = write_phantom_volumes(tmp_path, volumes=4, side=16)[0]
    learner = Learner(backbone=backbone, pixels=32, slices=4)
    learner.learn(north / "masks.csv", mask_column="mask")
    learner.export(tmp_path / "onnx", onnx=True)
    scans, masks = sorted(north.glob("scans/*"))[:2], {}
    for name, model in ("own", learner), ("onnx", OnnxModel.load(tmp_path / "onnx")):
        rows = model.predict(scans, tmp_path / name / "rows.csv")
        files = (nibabel.load(tmp_path / name / file) for file in rows["mask"])
        masks[name] = np.array([file.get_fdata() for file in files])
    assert masks["own"].any() and (masks["own"] != masks["onnx"]).mean() < 1e-3
    with pytest.raises(InputError, match="not masks"):
        model.predict(scans, per="patient")


def test_an_encoder_that_we_do_not_open(site, files, tmp_path):
    resnet = write_tiny_checkpoint(tmp_path / "resnet", "resnet")
    learner = Learner(backbone=resnet, pixels=64, limit=12).learn(site)
    learner.export(tmp_path / "onnx", onnx=True)
    same_rows(learner, tmp_path / "onnx", files[:3])


def test_the_graph_holds_the_calibration_that_is_named(backbone, sites, tmp_path):
    learner = Learner(backbone=backbone, pixels=32).learn(sites[0])
    learner.calibrate(sites[0], 0.3, positive="malignant", sensitivity=0.7)
    learner.learn(sites[1]).calibrate(sites[1], 0.3)
    learner.export(tmp_path / "onnx", onnx=True, site=sites[0].name)  # now stale
    files = sorted(sites[0].glob("images/*"))[:4]
    assert set(graph_alone(tmp_path / "onnx", files)[0]["decision"]) == {2}
    assert set(OnnxModel.load(tmp_path / "onnx").predict(files)["decision"]) == {
        "review"
    }
    rows = same_rows(learner, tmp_path / "onnx", files, site=sites[1].name)
    assert set(rows["decision"]) != {"review"}
