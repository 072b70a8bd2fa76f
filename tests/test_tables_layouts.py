"""The public downloads, rebuilt with invented rows, open from folder and label file."""

import random
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from medcl_nb.data.check import check
from medcl_nb.data.layouts import LAYOUTS
from medcl_nb.data.sites import Site

GRADING = "B. Disease Grading"
IDRID = f"{GRADING}/2. Groundtruths/%s. IDRiD_Disease Grading_%s Labels.csv"
IDRID_HEADER = "Image name,Retinopathy grade,Risk of macular edema "

# Layout → its label files, and each image's class (None: dropped), patient and split.
DOWNLOADS = {
    "aptos2019": (
        {
            "train.csv": "id_code,diagnosis\n0012e4,0\n000777,3",
            "test.csv": "id_code\nf",
        },
        {
            "train_images/0012e4.png": ("none", ""),
            "train_images/000777.png": ("npdr", ""),
        },
    ),
    "eyepacs": (
        {"trainLabels.csv": "image,level\n99901_left,4\n99901_right,1"},
        {
            "train/99901_left.jpeg": ("pdr", "99901"),
            "train/99901_right.jpeg": ("npdr", "99901"),
        },
    ),
    "ddr": (
        {
            "DR_grading/train.txt": "999-0001-400.jpg 0\n999-0002-000.jpg 5",
            "DR_grading/valid.txt": "999-0003-000.jpg 2",
            "DR_grading/test.txt": "20990101000000001.jpg 4",
        },
        {
            "DR_grading/train/999-0001-400.jpg": ("none", "", "train"),
            "DR_grading/train/999-0002-000.jpg": None,
            "DR_grading/valid/999-0003-000.jpg": ("npdr", "", "valid"),
            "DR_grading/test/20990101000000001.jpg": ("pdr", "", "test"),
        },
    ),
    "idrid": (
        {
            IDRID % ("a", "Training"): f"{IDRID_HEADER},,,\r\nIDRiD_901,0,1,,,",
            IDRID % ("b", "Testing"): f"{IDRID_HEADER}\r\nIDRiD_901,4,0",
        },
        {
            f"{GRADING}/1. Original Images/a. Training Set/IDRiD_901.jpg": ("none", ""),
            f"{GRADING}/1. Original Images/b. Testing Set/IDRiD_901.jpg": (
                "pdr",
                "",
                "test",
            ),
            "C. Localization/1. Original Images/a. Training Set/IDRiD_901.jpg": None,
        },
    ),
    "deepdrid": (
        {
            "regular-fundus-training.csv": "patient_id,image_id,left_eye_DR_Level,"
            "right_eye_DR_Level,patient_DR_Level\n900,900_l1,,0,4\n900,900_r1,4,,4"
        },
        {
            "Images/900/900_l1.jpg": ("none", "900"),
            "Images/900/900_r1.jpg": ("pdr", "900"),
        },
    ),
    "messidor2": (
        {
            "messidor_data.csv": "image_id,adjudicated_dr_grade,adjudicated_gradable\n"
            "a_PP.png,2,1\nIM9.jpg,0,1\nb_PP.png,,0"
        },
        {
            "IMAGES/a_PP.png": ("npdr", ""),
            "IMAGES/IM9.JPG": ("none", ""),
            "IMAGES/b_PP.png": None,
        },
    ),
    "ham10000": (
        {
            "HAM10000_metadata": "lesion_id,image_id,dx,dx_type\n"
            "H1,I_1,akiec,x\nH2,I_2,df,x"
        },
        {
            "HAM10000_images_part_1/I_1.jpg": ("malignant", "H1"),
            "HAM10000_images_part_2/I_2.jpg": ("benign", "H2"),
        },
    ),
    "isic2019": (
        {
            "ISIC_2019_Training_GroundTruth.csv": "image,MEL,NV,BCC,AK,"
            "BKL,DF,VASC,SCC,UNK\n"
            "I_1_downsampled,0,0,0,1.0,0,0,0,0,0\nI_2,0,0,0,0,0,0,0,1,0"
        },
        {
            "ISIC_2019_Training_Input/I_1_downsampled.jpg": ("benign", ""),
            "ISIC_2019_Training_Input/I_2.jpg": ("malignant", ""),
        },
    ),
    "isic2020": (
        {
            "ISIC_2020_Training_GroundTruth_v2.csv": "image_name,patient_id,lesion_id,"
            "diagnosis,target\nI_1,P1,L1,unknown,0\nI_2,P1,L2,melanoma,1"
        },
        {"train/I_1.jpg": ("benign", "P1"), "train/I_2.jpg": ("malignant", "P1")},
    ),
    "derm7pt": (
        {
            "meta/meta.csv": "case_num,diagnosis,clinic,derm\n"
            "1,melanosis,X/a.jpg,XYz/b.jpg\n"
            "2,melanoma (in situ),X/c.jpg,X/d.jpg\n3,lentigo,X/e.jpg,X/e.jpg",
            "meta/train_indexes.csv": "indexes\n2",
            "meta/valid_indexes.csv": "indexes\n0",
            "meta/test_indexes.csv": "indexes\n1",
        },
        {
            "images/X/a.jpg": None,
            "images/XYZ/b.jpg": ("benign", "1", "valid"),
            "images/X/d.jpg": ("malignant", "2", "test"),
            "images/X/e.jpg": ("benign", "3", "train"),
        },
    ),
    "pad-ufes-20": (
        {
            "metadata.csv": "patient_id,lesion_id,diagnostic,img_id\n"
            "P1,7,ACK,P1_7.png\nP2,7,SCC,P2_7.png"
        },
        {
            "imgs_part_1/P1_7.png": ("benign", "P1"),
            "imgs_part_3/P2_7.png": ("malignant", "P2"),
        },
    ),
}


def lay_out(folder: Path, tables: dict[str, str], images) -> None:
    for name in [*tables, *images]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name in tables:
            (folder / name).write_bytes(tables[name].encode())
        else:
            noise = random.Random(name).randbytes(16 * 16 * 3)
            Image.frombytes("RGB", (16, 16), noise).save(folder / name)


@pytest.mark.parametrize("name", LAYOUTS)
def test_download_opens_as_it_is(name, tmp_path):
    tables, images = DOWNLOADS[name]
    lay_out(tmp_path, tables, images)
    site = Site.open(tmp_path, labels="paper")
    cases = site.cases.set_index("path")[["label", "patient", "split"]]
    expected = {str(tmp_path / image): case for image, case in images.items() if case}
    assert set(cases.index) == set(expected)
    for path, case in expected.items():
        assert tuple(cases.loc[path])[: len(case)] == case
    assert not site.crop

    label_file = str(tmp_path / next(iter(tables)))
    alone = Site.open(label_file, labels="paper").cases
    assert list(alone["path"]) == list(
        site.cases["path"][site.cases["file"] == label_file]
    )

    problems = check(tmp_path)[0]["problems"]
    errors = {one["kind"] for one in problems if one["severity"] == "error"}
    trained = Site.open(tmp_path).cases.query("split == 'train'")["label"].nunique()
    assert errors == {0: {"no-training"}, 1: {"one-class"}}.get(trained, set())


def test_a_lost_test_image_is_not_taken_from_the_training_set(tmp_path):
    tables, images = DOWNLOADS["idrid"]
    lay_out(tmp_path, tables, [image for image in images if "Testing" not in image])
    assert list(Site.open(tmp_path).cases["path"] != "") == [True, False]


def test_one_table_saved_in_many_ways_gives_one_report(tmp_path):
    ids = [f"{number:03d}" for number in range(24)]
    lay_out(tmp_path, {}, [f"images/{image}.png" for image in ids])
    table = pd.DataFrame(
        {"image": ids, "label": ["NA", "bösartig", "1-2"] * 8, "patient": ids}
    )
    table.to_csv(tmp_path / "plain.csv", index=False)
    table.iloc[::-1, ::-1].to_csv(tmp_path / "turned.csv", sep=";", encoding="cp1252")
    table.rename(columns=str.upper).to_csv(
        tmp_path / "wide.txt", sep="\t", encoding="utf-16", index=False
    )
    table.to_excel(tmp_path / "book.xlsx", startrow=2, startcol=1, index=False)

    def report(name):
        (found,) = check(tmp_path / name)
        return found | {"problems": [one["message"] for one in found["problems"]]}

    assert report("plain.csv")["classes"] == {"1-2": 8, "NA": 8, "bösartig": 8}
    for name in ["turned.csv", "wide.txt", "book.xlsx"]:
        assert report(name) == report("plain.csv")


def test_checking_imports_nothing_heavy():
    heavy = "{'openpyxl', 'pydicom', 'torch'} & set(sys.modules)"
    code = f"import sys, medcl_nb.data.check; assert not {heavy}"
    subprocess.run([sys.executable, "-c", code], check=True)
