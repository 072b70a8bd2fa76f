"""Images in memory and datasets give what their files give."""

import io
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from medcl_nb import Learner, Site, check
from medcl_nb.data.phantoms import write_phantom_sites


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return write_phantom_sites(tmp_path_factory.mktemp("memory"), 30, 32)[0]


@pytest.fixture(scope="module")
def new(backbone):
    return lambda: Learner(backbone=backbone, pixels=32, width=32)


def test_every_form_of_an_image_gets_the_answer_of_its_file(site, new):
    learner, file = new().learn(site), next(site.glob("images/*"))
    array = np.array(Image.open(file))
    tensor = torch.from_numpy(array).permute(2, 0, 1) / 255
    forms = [Image.open(file), array, tensor, file.read_bytes()]
    forms += [io.BytesIO(forms[-1]), tensor[None]]
    expected = learner.predict(file)["p_benign"][0]
    assert learner.predict(forms)["p_benign"].tolist() == pytest.approx([expected] * 6)
    assert learner.predict(tensor)["p_benign"][0] == expected

    features = learner.embed([file, *forms]).features
    assert np.allclose(features, features[0], atol=1e-5)
    from_file, from_array = learner.explain([file, array], grid=3)
    assert np.allclose(from_file.regions, from_array.regions, atol=1e-5)
    assert len(repr([from_array, learner.embed(array)])) < 120

    broken = learner.predict([b"no image", array])
    assert broken["status"][0].startswith("this is not") and broken["status"][1] == "ok"


@pytest.mark.parametrize("library", ["torch", "datasets"])
def test_a_dataset_teaches_what_its_folder_does(site, new, library, tmp_path):
    table = pd.read_csv(site / "labels.csv")
    files = [str(site / image) for image in table["image"]]
    columns = {name: table[name].tolist() for name in ("label", "patient")}
    if library == "torch":
        images = [np.array(Image.open(file)) for file in files]
        dataset = torch.utils.data.StackDataset(image=images, **columns)
    else:
        images = [{"bytes": Path(file).read_bytes(), "path": None} for file in files]
        dataset = datasets.Dataset.from_dict({"image": images} | columns)
        dataset = dataset.cast_column("image", datasets.Image())
    opened = Site.open(dataset, name="north")
    assert opened.cases["split"].equals(Site.open(site).cases["split"])
    assert check(dataset)[0]["patients"] == table["patient"].nunique()

    learner = new().learn(opened, out=tmp_path / "model")
    expected = new().learn(site).predict(files)["p_benign"]
    assert np.allclose(learner.predict(dataset)["p_benign"], expected, atol=1e-5)
    learner.audit(opened, tmp_path / "audit")
    for path in tmp_path.rglob("*.*"):
        assert b"<memory" not in path.read_bytes(), path
