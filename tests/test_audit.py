"""`medcl embed` and `medcl audit`, from an exported model."""

import shutil

import numpy as np
import pandas as pd

from medcl_nb import Learner


def test_an_export_embeds_and_audits(medcl, backbone, sites, tmp_path):
    north, south, _ = sites
    model, out = tmp_path / "export", tmp_path / "audit"
    Learner(backbone=backbone, pixels=32).learn(north).export(model)
    shutil.copy(north / "images/case-0-0000.png", south / "images/case-1-0002.png")

    medcl("audit", model, north, south, "--out", out)
    pair = pd.read_csv(out / "duplicates.csv").iloc[0]
    assert list(pair[["image", "twin", "similarity", "label", "twin_label"]]) == [
        *["images/case-0-0000.png", "images/case-1-0002.png"],
        *[1, "benign", "malignant"],
    ]
    labels = pd.read_csv(out / "labels.csv")
    assert list(labels)[:4] == ["image", "label", "suggested", "doubt"]
    assert len(labels) == 80 and labels["doubt"].is_monotonic_decreasing
    medcl("audit", model, north, "--out", south, status=2)

    (south / "images/case-1-0001.png").unlink()
    tables, file = [north / "labels.csv", south / "labels.csv"], tmp_path / "f.npz"
    medcl("embed", model, *tables, "--out", file, status=3)
    with np.load(file) as saved:
        features, images = saved["features"], saved["image"]
    assert images[42] == pair["twin"] and np.isnan(features[41]).all()
    assert np.allclose(features[0], features[42], atol=1e-5)
