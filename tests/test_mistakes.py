"""Mistakes that are easy to make, and must not pass unseen."""

import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
from conftest import edit_labels
from PIL import Image

from medcl_nb import InputError, Learner, Site, check


def kinds(*sites):
    return {
        problem["kind"] for report in check(sites) for problem in report["problems"]
    }


def counts(model):
    return [
        site["counts"]
        for site in json.loads((model / "model.json").read_text())["sites"]
    ]


@pytest.fixture
def class_folders(sites, tmp_path):
    for case in Site.open(sites[0]).cases.itertuples():
        (tmp_path / "folders" / case.label).mkdir(parents=True, exist_ok=True)
        shutil.copy(case.path, tmp_path / "folders" / case.label)
    return tmp_path / "folders"


def test_a_label_map_is_inherited_only_beyond_doubt(medcl, sites, tiny, tmp_path):
    a, b, c = sites
    edit_labels(a, label=np.arange(40) // 2 % 5)
    edit_labels(b, label=np.arange(40) // 2 % 3)  # already in the model's classes
    edit_labels(c, label=np.arange(40) // 2 % 2 + 3)
    medcl("learn", tmp_path / "model", a, "--labels", "1=1,2=1,3=1,4=2", *tiny)
    medcl("learn", tmp_path / "model", b)
    assert "label map 3=1, 4=2" in medcl("learn", tmp_path / "model", c).err
    assert [list(each) for each in counts(tmp_path / "model")[1:]] == [
        ["0", "1", "2"],
        ["1", "2"],
    ]


def test_numbers_from_a_spreadsheet_are_no_new_classes(medcl, sites, tiny, tmp_path):
    edit_labels(sites[0], label=np.arange(40) // 2 % 2)
    edit_labels(sites[1], label=np.arange(40) // 2 % 2 * 1.0)
    assert "similar-classes" in kinds(*sites[:2]) - kinds(sites[1])
    medcl("learn", tmp_path / "model", sites[0], *tiny)
    assert "'0.0=0'" in medcl("learn", tmp_path / "model", sites[1], status=2).err
    said = medcl(
        "evaluate",
        tmp_path / "model",
        sites[2],
        "--all",
        "--out",
        tmp_path / "e",
        status=2,
    )
    assert "--labels" in said.err
    medcl(
        "evaluate",
        tmp_path / "model",
        sites[2],
        "--all",
        "--out",
        tmp_path / "e",
        "--labels",
        "benign=0,malignant=1",
    )


def test_our_own_outputs_are_not_taken_for_data(medcl, class_folders, sites, tiny):
    run = class_folders / "run"
    medcl("run", class_folders, "--out", run, "--test-share", "0.3", *tiny)
    medcl(
        "predict",
        run / "model",
        class_folders / "benign",
        "--out",
        class_folders / "p.csv",
    )
    assert check(class_folders)[0]["classes"] == {"benign": 20, "malignant": 20}
    assert "Did you mean" in medcl("learn", run, sites[1], *tiny, status=2).err
    assert not (run / "model.json").exists()


def test_rollback_does_not_take_a_finished_site_for_an_unfinished_one(
    medcl, sites, tiny, tmp_path
):
    for site in sites[:2]:
        medcl("learn", tmp_path / "model", site, *tiny)
    (tmp_path / "model/private/unfinished.safetensors").touch()
    assert "unfinished" in medcl("rollback", tmp_path / "model", status=2).err
    assert len(counts(tmp_path / "model")) == 2


@pytest.mark.parametrize("column", ["Patient Name", "Remark"])
def test_people_do_not_become_classes(medcl, sites, tiny, tmp_path, column):
    table = pd.read_csv(sites[0] / "labels.csv")[["image"]]
    table[column] = [f"Jane Doe {number}" for number in table.index]
    table.to_csv(sites[0] / "labels.csv", index=False)
    assert (
        "--label-column"
        in medcl("learn", tmp_path / "model", sites[0], *tiny, status=2).err
    )


def test_one_class_in_the_training_part_is_one_class(sites):
    edit_labels(
        sites[0],
        split=lambda rows: rows["label"].map({"benign": "train", "malignant": "test"}),
    )
    assert "one-class" in kinds(sites[0])


def test_doubtful_patient_ids_are_named(sites):
    edit_labels(sites[0], patient=[f"{n // 2:0{1 + n % 2 * 2}}" for n in range(40)])
    edit_labels(sites[1], patient="study 1")
    edit_labels(sites[2], patient="#N/A")
    for site, kind in zip(
        sites, ["similar-patients", "large-patient", "no-patient"], strict=True
    ):
        assert kind in kinds(site)


def test_classes_one_folder_deeper_are_suspected(class_folders, tmp_path):
    assert "nested-folders" not in kinds(class_folders)
    for year in ("2023", "2024"):
        shutil.copytree(class_folders, tmp_path / "years" / year)
    assert "nested-folders" in kinds(tmp_path / "years")


def test_deep_images_that_scale_differently_are_named(class_folders):
    def save(name, brightest):
        values = np.linspace(0, brightest, 64).reshape(8, 8).astype(np.uint16)
        Image.fromarray(values).save(class_folders / "benign" / name)

    save("a.png", 4000)
    save("b.tif", 3000)
    assert "mixed-depths" not in kinds(class_folders)
    save("c.png", 1000)
    assert "mixed-depths" in kinds(class_folders)


def test_a_volume_in_a_folder_gets_its_row(sites, backbone):
    scan = nibabel.Nifti1Image(np.arange(512.0).reshape(8, 8, 8), np.eye(4))
    scan.to_filename(sites[1] / "images/scan.nii.gz")
    learner = Learner(backbone=backbone, pixels=32).learn(sites[0])
    assert "volume" in learner.predict(sites[1] / "images")["status"].iloc[-1]
    with pytest.raises(InputError, match="Pass test_share to Site.open"):
        learner.learn(Site.open(sites[1]), test_share=0.5)


@pytest.mark.parametrize("method", ["der++", "joint"])
def test_a_method_that_keeps_images_says_so(medcl, sites, tiny, tmp_path, method):
    said = medcl(
        "run",
        sites[0],
        "--out",
        tmp_path / "run",
        "--method",
        method,
        "--test-share",
        "0.3",
        *tiny,
    )
    report = (tmp_path / "run/report.html").read_text("utf-8")
    assert "KEEPS PATIENT IMAGES" in said.err and "KEEPS PATIENT IMAGES" in report
    medcl("export", tmp_path / "run/model", tmp_path / "copy")
    sizes = [
        sum(path.stat().st_size for path in tmp_path.glob(f"{name}/**/*.safetensors"))
        for name in ("run", "copy")
    ]
    assert sizes[0] - sizes[1] > 20 * 32 * 32 * 3


def test_a_label_that_may_be_a_class_is_learned_with_a_warning(sites):
    edit_labels(sites[0], label=["ductal", "lobular", "ductal/lobular", "NAT"] * 10)
    (report,) = check(sites[0])
    assert len(report["classes"]) == 4
    assert {problem["severity"] for problem in report["problems"]} == {"warning"}
    assert "odd-label" in kinds(sites[0])
    assert "odd-label" not in kinds(Site.open(sites[0], labels="ductal/lobular=mixed"))


@pytest.mark.parametrize(
    "table, folder, named",
    [
        ("data/{}/metadata.csv", "data/{}", False),
        ("{}.csv", "{}_images", False),
        ("labels_{}.csv", "images/{}", False),
        ("{}/2019/cases.csv", "{}/2019", True),
        ("{}-2019/ISIC_{}_GT.csv", "{}-2019", True),
    ],
)
def test_each_split_keeps_its_own_table_and_images(tmp_path, table, folder, named):
    splits = ["train", "valid", "test"]
    tables = [tmp_path / table.format(split, split) for split in splits]
    for split, file in zip(splits, tables, strict=True):
        (tmp_path / folder.format(split)).mkdir(parents=True)
        (tmp_path / folder.format(split) / "1.png").write_text(split)
        file.write_text(f"image,label\n1.png,{split}-class\n")
    cases = Site.open(tmp_path, table=tables if named else None).cases
    assert len(cases) == 3
    for case in cases.itertuples():
        assert case.label == f"{case.split}-class"
        assert Path(case.path).read_text() == case.split
