"""Volumes go through the same commands as flat images."""

import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest

from medcl_nb import InputError, Learner, Site
from medcl_nb.data.volume_phantoms import write_phantom_volumes, write_series


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    return write_phantom_volumes(tmp_path_factory.mktemp("scans"), 12, side=12)


@pytest.fixture(scope="module")
def small(backbone):
    return {"backbone": backbone, "pixels": 32, "slices": 3}


@pytest.fixture(scope="module")
def model(scans, small, tmp_path_factory):
    Learner(**small).learn(scans[0]).learn(
        scans[1], out=(out := tmp_path_factory.mktemp("model"))
    )
    return out


@pytest.fixture(scope="module")
def forms(scans, tmp_path_factory):
    """One scan in five forms."""
    folder = tmp_path_factory.mktemp("forms")
    scan = nibabel.load(scans[0] / "scans/north-001.nii.gz")
    turned = scan.as_reoriented([[2, -1], [0, 1], [1, -1]])
    nibabel.save(scan, folder / "plain.nii.gz")
    nibabel.save(turned, folder / "turned.nii")
    write_series(scan, folder / "frames.dcm")
    write_series(scan, folder / "series")
    write_series(turned, folder / "study/turned")
    return folder


def test_every_form_of_a_scan_gets_one_answer(model, forms, scans):
    learner = Learner.load(model)
    assert (learner.settings["window"], len(learner.settings["planes"])) == (("ct",), 3)
    upload = (forms / "plain.nii.gz").read_bytes()
    said = learner.predict([forms, upload, scans[0] / "scans/north-002.nii.gz"])
    assert list(said["status"]) == ["ok"] * 7
    assert said["p_nodule"][:6].nunique() == 1 < said["p_nodule"].nunique()


def test_check_names_what_is_wrong_with_a_series(scans, sites, tmp_path, medcl):
    site = shutil.copytree(scans[1], tmp_path / "site")
    (site / "scans/south-000/I14").unlink()
    shutil.copy(site / "scans/south-002/I0", site / "scans/south-001/other")
    shutil.copy(next(sites[0].rglob("case*")), site / "scans/photo.png")
    table = pd.read_csv(site / "classes.csv")
    table.loc[2:4, "image"] = ["photo", "south-003", "D:\\export\\south-004"]
    table.to_csv(site / "classes.csv", index=False)
    errors = [
        line
        for line in medcl("check", site, status=2).out.splitlines()
        if "error:" in line
    ]
    causes = ["lacks 1 slice between", "holds 2 series", "a flat image among volumes"]
    for row, (line, cause) in enumerate(zip(errors, causes, strict=True), 2):
        assert f"row {row}" in line and cause in line


def test_a_series_in_a_class_folder_is_one_case(scans, small, tmp_path):
    for number, series in enumerate(sorted((scans[1] / "scans").iterdir())[:6]):
        shutil.copytree(series, tmp_path / "site" / "ab"[number % 2] / series.name)
    assert list(Site.open(tmp_path / "site").cases["label"]) == [*"aaabbb"]

    flat = Learner(**small).learn(tmp_path / "site", single_slices=True)
    assert flat.settings["planes"] is None
    assert len(flat.predict(tmp_path / "site/a/south-000")) == 6  # its slices
    (status,) = flat.predict(scans[0] / "scans/north-000.nii.gz")["status"]
    assert "the model reads flat images" in status


def test_what_cannot_serve_volumes_says_so(model, scans, sites, small):
    with pytest.raises(InputError, match="cannot learn volumes"):
        Learner("l2p", **small).learn(scans[0])
    with pytest.raises(InputError, match="none for flat images"):
        Learner(window="lung", **small).learn(sites[0])
    with pytest.raises(InputError, match="the model reads volumes"):
        Learner.load(model).learn(sites[0], new_classes=["benign"])


def test_a_site_of_volumes_can_be_forgotten(model, scans, small):
    left = Learner.load(model).forget("south").predict(scans[0] / "scans")
    alone = Learner(**small).learn(scans[0]).predict(scans[0] / "scans")
    np.testing.assert_allclose(left["p_nodule"], alone["p_nodule"], atol=1e-9)


def test_a_mask_lies_on_its_scan_however_that_is_stored(scans, forms, small, tmp_path):
    learner = Learner(**small | {"slices": 8}).learn(scans[0], table="masks.csv")
    said = learner.predict(forms, tmp_path / "said.csv")
    written = [nibabel.load(tmp_path / name) for name in said["mask"]]
    turned = written[list(said["image"]).index(str(forms / "turned.nii"))]
    np.testing.assert_array_equal(
        turned.affine, nibabel.load(forms / "turned.nii").affine
    )

    drawn = nibabel.load(scans[0] / "outlines/north-001.nii.gz")
    truth, first, *others = map(nibabel.as_closest_canonical, [drawn, *written])
    assert len(others) == 4
    for other in others:
        np.testing.assert_array_equal(other.dataobj, first.dataobj)
        np.testing.assert_allclose(other.affine, truth.affine, atol=1e-3)
    liver, found = (one.get_fdata() == 1 for one in (truth, first))
    assert (liver & found).sum() / (liver | found).sum() > 0.6
