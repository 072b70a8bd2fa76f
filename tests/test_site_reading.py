"""Sites whose rows, splits or classes are easily read wrongly."""

import ntpath
import os
import pathlib
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, SecondaryCaptureImageStorage

from medcl_nb import InputError, Site, check
from medcl_nb.data import sources
from medcl_nb.data.check import describe
from medcl_nb.data.splits import SplitRule


def pictures(folder, names):
    random = np.random.default_rng(list(folder.name.encode()))
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 255, (8, 8, 3), np.uint8)).save(
            folder / name
        )


def listed(folder, names, table="labels.csv", **columns):
    pictures(folder, names)
    labels = np.resize(columns.pop("label", ["a", "b"]), len(names))
    rows = pd.DataFrame({"image": names, "label": labels, **columns})
    rows.to_csv(folder / table, index=False)
    return folder


def splits(source, **options):
    cases = Site.open(source, **options).cases
    return dict(zip(cases["image"], cases["split"], strict=True))


def said(source, severity="error", **options):
    problems = check(source, **options)[0]["problems"]
    return " ".join(one["message"] for one in problems if one["severity"] == severity)


def test_a_filter_compares_as_text_and_in_a_file(tmp_path):
    names = ["a.png", "b.png", "c.png", "d.png"]
    listed(tmp_path, names, age=[9, 65, 70, 100], region=["FACE", "ARM"] * 2)
    assert list(splits(tmp_path, where="region!=FACE")) == ["b.png", "d.png"]
    assert list(splits(tmp_path, where="age>=65")) == names[1:]
    (tmp_path / "site.toml").write_text('where = {age = [">=18", "<70"]}')
    assert list(splits(tmp_path)) == ["b.png"]


def test_files_of_one_name_are_spread_wherever_the_site_lies(tmp_path):
    names = [f"{number}/front.png" for number in range(60)]
    site = listed(tmp_path / "site", [*names, "0/only.png"], row=range(61))
    spread = splits(site)
    assert set(spread.values()) == {"train", "valid", "test"}
    assert spread["0/only.png"] == SplitRule().split("only")
    assert splits(shutil.copytree(site, tmp_path / "far/away")) == spread
    for row in range(0, 60, 6):
        assert splits(site, where=f"row={row}").items() <= spread.items()
    assert (
        len({splits(site, split_rule=1)[name] for name in names[:1] + names[-3:]}) == 1
    )
    assert check(site)[0]["splits"] == pd.Series(spread).value_counts().to_dict()


def test_folders_that_are_patients(tmp_path):
    names = [f"patient{n // 2:05}/study{n % 2}/view.png" for n in range(60)]
    cases = Site.open(listed(tmp_path / "same", names)).cases
    assert list(cases["patient"]) == [name[:12] for name in names]
    names = [f"patient{n // 2:05}/{n}.png" for n in range(20)]
    site = listed(tmp_path / "unique", names)
    assert splits(site) == splits(site, split_rule=1)
    assert "--patient-pattern 'patient[0-9]+'" in said(site, "warning")
    assert check(site, patient_pattern="patient[0-9]+")[0]["patients"] == 10


@pytest.mark.parametrize("patients", [1, 10])
def test_dicom_names_the_patient(tmp_path, patients):
    for number in range(20):
        header = Dataset()
        header.PatientID = f"H{number % patients + 41}"
        header.SOPClassUID, header.SOPInstanceUID = SecondaryCaptureImageStorage, "1.2"
        header.file_meta = FileMetaDataset()
        header.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        header.save_as(folder / f"{number}.dcm", enforce_file_format=True)
    assert Site.open(tmp_path).cases["patient"].nunique() == patients
    assert (splits(tmp_path) == splits(tmp_path, split_rule=1)) == (patients == 1)
    assert set(Site.open(tmp_path, patient_column="").cases["patient"]) == {""}


@pytest.mark.parametrize("table", ["labels.csv", "metadata.csv"])
def test_a_table_in_each_split_folder(tmp_path, table):
    folders = {"train": "train", "validation": "valid", "test_images": "test"}
    for folder in folders:
        listed(tmp_path / folder, [f"{number}.png" for number in range(6)], table)
    named = [f"{folder}/{table}" for folder in folders]
    for options in [{}, {"table": named}]:
        cases = Site.open(tmp_path, **options).cases
        homes = [folders[pathlib.Path(path).parent.name] for path in cases["path"]]
        assert list(cases["split"]) == homes and len(homes) == 18
    assert splits(tmp_path, table=named, split_rule=1) == {
        f"{number}.png": SplitRule().split(str(number)) for number in range(6)
    }


@pytest.mark.parametrize(
    ("label", "cause"),
    [("NA", "missing"), ("?", "missing"), ("a|c", "several"), ("['a','b']", "several")],
)
def test_labels_that_are_no_classes(tmp_path, label, cause):
    names = [f"{number}.png" for number in range(24)]
    listed(tmp_path, names, label=["a", "None", label])
    assert cause in said(tmp_path)
    assert list(check(tmp_path, skip_bad=True)[0]["classes"]) == ["None", "a"]
    assert not said(tmp_path, labels=f"{label}=c")
    assert not said(tmp_path, labels={label: label})
    assert bool(said(tmp_path, empty_label="c")) == (cause == "several")


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        ("train/a train/b test_images", "in no class folder"),
        ("train/a train/b new", "'new' lies beside the splits"),
        ("images masks", "looks like a picture, not a mask"),
        ("train/images train/thumbnails", "is named for a kind of file"),
        ("a/images a/masks b/images", "'masks' holds masks"),
    ],
)
def test_folders_that_are_no_classes(tmp_path, folders, cause):
    pictures(tmp_path, [f"{one}/{n}.png" for one in folders.split() for n in range(4)])
    assert cause in said(tmp_path)


def test_a_table_on_another_drive(tmp_path, monkeypatch):
    listed(tmp_path, ["a.png"])
    table = sources.find_source(tmp_path, {}).listings[0].table
    table = sources.replace(table, file="D:\\tables\\labels.csv")
    with monkeypatch.context() as windows:
        windows.setattr(os, "path", ntpath)
        windows.setattr(sources, "PurePath", pathlib.PureWindowsPath)
        found = sources._listing(table, sources.Part(table.file), "C:\\site", {}, None)
    assert found.finder._roots == ["C:\\site", "D:\\tables"]


def test_a_closed_folder_is_not_called_missing(tmp_path, monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Permission denied")

    with monkeypatch.context() as closed, pytest.raises(InputError, match="permission"):
        closed.setattr(os, "stat", refuse)
        Site.open(tmp_path)


def test_many_classes_keep_every_line_short(tmp_path):
    names = [f"{number}.png" for number in range(500)]
    text = describe(check(listed(tmp_path, names, label=[f"\x1b[{n}" for n in names])))
    assert max(map(len, text.splitlines())) < 1000 and "\x1b" not in text
