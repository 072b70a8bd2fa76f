"""A model of masks through its life, as a user drives it."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from medcl_nb import InputError, Learner, Results, federate
from medcl_nb.base.overlap import overlap
from medcl_nb.data.phantoms import write_phantom_masks

NAMES = {"structures": "1=spot,2=core"}


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """The first site never outlined the core."""
    sites = write_phantom_masks(tmp_path_factory.mktemp("masks"), 20, 32)[:2]
    for path in (sites[0] / "masks").iterdir():
        Image.fromarray(np.uint8(np.asarray(Image.open(path)) == 1)).save(path)
    return sites


@pytest.fixture(scope="module")
def new(backbone):
    return lambda: Learner(backbone=backbone, pixels=32)


@pytest.fixture(scope="module")
def run(new, sites, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    new().run(sites, out, test_share=0.3, **NAMES)
    return out


def weights(learner, name):
    method = learner.method
    return method.weights.unflatten(1, (-1, 49))[:, method.classes.index(name)].numpy()


def test_a_run_scores_each_structure_where_it_is_known(run):
    results, saved = Results.load(run), json.loads((run / "results.json").read_text())
    assert np.shape(saved["dice"]) == (2, 2) and saved["dice"][0][0] > 0.8
    table = results.by_site.set_index("output")
    assert table["dice"]["core"].isna().tolist() == [True, False]
    spot = table.loc["spot"].iloc[0]
    assert spot["dice_low"] < spot["dice"] < spot["dice_high"] and spot["hd95"] < 5
    assert (run / "overlays.html").read_text("utf-8").count("data:image/jpeg") == 9
    assert "data:image/jpeg" not in (run / "report.html").read_text("utf-8")


def test_the_written_masks_are_those_that_were_scored(run, sites, tmp_path):
    learner = Learner.load(run / "model")
    learner.export(tmp_path / "copy")
    inputs = [sites[1], tmp_path / "lost.png"]
    Learner.load(tmp_path / "copy").predict(inputs, tmp_path / "answers.csv")
    said = pd.read_csv(tmp_path / "answers.csv", index_col="image")
    assert said["mask"].isna().tolist() == [False] * 20 + [True]
    unread = learner.predict(inputs[1])
    assert list(unread.columns) == ["image", *said.columns]
    assert unread["refer"].isna().all()
    assert said["refer"].count() == 20 and said["structures"].iloc[0] == "2=core|1=spot"
    for case in learner.evaluate(sites[1]).predictions.itertuples():
        mask = np.asarray(
            Image.open(tmp_path / said["mask"][str(sites[1] / case.image)])
        )
        drawn = np.asarray(Image.open(sites[1] / case.image.replace("images", "masks")))
        assert overlap(mask == 1, drawn == 1).dice == pytest.approx(case.dice_spot)
        assert (mask == 2).sum() == case.area_core


def test_a_site_that_lacks_a_structure_leaves_it_alone(run, new, sites):
    both = Learner.load(run / "model")
    alone = new().learn(sites[1], test_share=0.3, **NAMES)
    np.testing.assert_allclose(weights(both, "core"), weights(alone, "core"), atol=1e-9)
    assert abs(weights(both, "spot") - weights(alone, "spot")).max() > 1e-3
    both.forget(sites[0].name)
    np.testing.assert_allclose(weights(both, "spot"), weights(alone, "spot"), atol=1e-9)


def test_a_redrawn_mask_cannot_be_taken_out(run, sites, tmp_path):
    learner, table = Learner.load(run / "model"), pd.read_csv(sites[1] / "labels.csv")
    before = weights(learner, "core")
    for column in "image", "mask":
        table[column] = [str(sites[1] / name) for name in table[column]]
    with pytest.raises(InputError, match="row"):
        learner.forget(sites[1].name, cases=table[1:2].assign(mask=table["mask"][2]))
    learner.forget(sites[1].name, cases=table[::3])  # none of these has a core
    assert abs(weights(learner, "core") - before).max() > 1e-3
    learner.learn(table[::3], add_to=sites[1].name)
    np.testing.assert_allclose(weights(learner, "core"), before, atol=1e-7)


def test_a_federation_equals_the_sites_in_turn(run, sites, backbone, tmp_path):
    given = {"backbone": backbone, "pixels": 32, "test_share": 0.3, **NAMES}
    results = federate([[site] for site in sites], tmp_path, "ridge", **given)
    np.testing.assert_allclose(results.dice[-1], Results.load(run).dice[-1], atol=1e-3)


def test_what_cannot_serve_masks_says_so(run, sites, backbone):
    with pytest.raises(InputError, match="masks"):
        Learner("uniprompt", backbone=backbone, pixels=32).learn(sites[0])
    learner = Learner.load(run / "model")
    for command in learner.calibrate, learner.explain, learner.audit:
        with pytest.raises(InputError, match="not masks"):
            command(sites[0])
