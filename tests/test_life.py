"""Cases come and go, and the model is the one that a fresh start would give."""

import copy
import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from medcl_nb import InputError, Learner, Site
from medcl_nb.data import phantoms
from medcl_nb.data.check import checked
from medcl_nb.learning.manifest import manifest_of
from medcl_nb.models.noise import spent
from medcl_nb.models.sums import square_of


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("life")
    phantoms.write_phantom_sites(root, images=48, size=32)
    phantoms.write_phantom_cases(root, images=48, size=32)
    return root


@pytest.fixture
def new(backbone):
    settings = {"backbone": backbone, "pixels": 32, "width": 64}
    return lambda method=None, **more: Learner(method, **settings | more)


def table_of(folder):
    table = pd.read_csv(folder / "labels.csv", dtype=str)
    paths = [name for name in ("image", "mask") if name in table]
    return table.assign(**{name: f"{folder}/" + table[name] for name in paths})


def assert_same(ours, theirs):
    def records(learner):
        sites = learner.model.sites
        return [(site.name, site.counts, site.groups, site.images) for site in sites]

    assert records(ours) == records(theirs)
    weights = theirs.method.weights
    assert (ours.method.weights - weights).abs().max() < 1e-3 * weights.abs().max()


def with_findings(table):
    """Only the last patient's second finding is uncertain."""
    wide = np.where(table.index < 46, (table.index // 2 % 3 == 0).astype(int), -1)
    dark = (table.pop("label") == "malignant").astype(int)
    return table.assign(dark=dark, wide=wide)


@pytest.mark.parametrize("target", ["classes", "grades", "findings", "masks"])
def test_adding_and_withdrawing_equal_a_fresh_start(target, root, new):
    table, settings, options = table_of(root / "synthetic-clear"), {}, {}
    if target == "classes":  # the last patient has a class to themselves
        table.loc[46:, "label"] = "rare"
    elif target == "grades":  # the hash must take no test cases out of the new ones
        table = table_of(root / "synthetic-cases")
        table["split"] = np.where(table.index < 6, "test", "train")
        settings = {"grades": "naevus,keratosis,carcinoma,melanoma"}
        settings |= {"text_columns": "age,itch", "learns_validation": False}
        options = {"test_share": 0.8}
    elif target == "findings":
        table, options = with_findings(table), {"findings": "dark,wide"}
    elif target == "masks":
        table = table_of(phantoms.write_phantom_masks(root / "masks", 12, 32)[0])
        options = {"mask_column": "mask"}
    early, late = table[: len(table) * 3 // 4], table[len(table) * 3 // 4 :]
    first = new(**settings).learn(early, name="north", **options)
    learner, whole = copy.copy(first), copy.copy(first)
    if target == "classes":
        fresh = new().learn(table, name="north")
        assert_same(whole.learn(table, name="north", replace=True), fresh)
    else:
        whole = new(**settings).learn(table, name="north", **options)
    assert_same(learner.learn(late, add_to="north"), whole)
    if target == "findings":
        learner.calibrate(table, name="north", positive="dark", sensitivity=0.5)
    assert_same(learner.forget("north", cases=late[::-1]), first)
    assert not numbers_in(
        manifest_of(learner.model).model_dump(mode="json")["calibrations"]
    )
    assert list(learner.history["action"]) == ["learned", "added", "withdrawn"]


def test_a_label_is_corrected_and_nothing_else_is_subtracted(root, new):
    table, other = (table_of(root / f"synthetic-{one}") for one in ("clear", "soft"))
    table["split"] = np.where(table.index < 44, "train", "test")
    wrong = table.assign(label=table["label"].mask(table.index == 0, "malignant"))
    learner = new().learn(wrong, name="north").learn(other, name="south")
    for cases, cause in [
        (table[:1], "row 1: .* with another label"),
        (other[:9], "is no case of north.* one of south"),
        (wrong, "all the training images"),
    ]:
        with pytest.raises(InputError, match=cause):
            learner.forget("north", cases=cases)
    with pytest.raises(InputError, match="already a case of north"):
        learner.learn(table[:1], add_to="north")
    with pytest.raises(InputError, match="no site 'east'"):
        learner.learn(other, name="east", replace=True)
    with pytest.raises(InputError, match="same images as south"):
        learner.learn(other, name="north", replace=True)

    learner.forget("north", cases=wrong[:1])
    with pytest.raises(InputError, match="has already left"):
        learner.forget("north", cases=wrong[:1])
    with pytest.raises(InputError, match="latest change was to cases"):
        learner.rollback()
    learner.learn(table[:1], add_to="north")
    assert_same(learner, new().learn(table, name="north").learn(other, name="south"))
    assert learner.calibrate(table, name="copy").left_out


def test_overlap_is_noticed(root, new, caplog):
    table = table_of(root / "synthetic-clear").assign(split="train")
    table.loc[:3, "split"] = "test"
    learner = new(precision="bf16").learn(table[:24], name="north")
    assert learner.calibrate(table[4:], name="copy").images == 24
    with pytest.raises(InputError, match="20 of 20 images are of patients"):
        learner.calibrate(table[4:24], name="copy")
    notes = learner.evaluate(table, all=True, name="copy").info["notes"]
    assert "learned 20 of these 48 images, as north" in notes[0]
    learner.learn(table, name="grown")
    assert "already learned 20 images of its 48, as north" in caplog.text
    learner.forget("north", cases=table[4:6])
    assert "grown has 2 of these" in caplog.text and "a faint trace" in caplog.text


def numbers_in(value):
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return {number for one in inner for number in numbers_in(one)}
    return {value} if isinstance(value, float) and value != round(value, 3) else set()


def test_a_withdrawn_patient_leaves_no_trace(root, backbone, medcl, tmp_path):
    """The folder and the cache become those of a model that never met the patient."""
    site = shutil.copytree(root / "synthetic-cases", tmp_path / "north")
    table = table_of(site).assign(split="train")
    table.loc[44:, "split"], table.loc[:1, "region"] = "test", "earlobe"
    table.to_csv(site / "labels.csv", index=False)
    flags = ["--backbone", backbone, "--pixels", 32, "--text-columns", "age,region"]
    model, never = tmp_path / "model", tmp_path / "never"
    cache = {one: ["--cache", tmp_path / f"{one.name}-cache"] for one in (model, never)}
    patient, others = (["--where", f"patient{sign}patient-0"] for sign in ("=", "!="))
    medcl("learn", never, site, *flags, *cache[never], *others)
    medcl("learn", model, site, *flags, *cache[model])
    screening = ["--positive", "melanoma,carcinoma", "--sensitivity", 0.8]
    medcl("calibrate", model, site, *screening, *cache[model])
    leaving = checked([Site.open(table[:2])], training=False)[0].cases["digest"]
    before = json.loads((model / "model.json").read_text("utf-8"))
    old_files = {path.name for path in model.rglob("*.safetensors")}

    for path in table["image"][2:]:
        shutil.move(path, f"{path}.gone")
    said = medcl("forget", model, "north", "--cases", site, *patient, *cache[model])
    assert "Took 2 images out" in said.out

    # No old file, digest or measured number is left.
    after = json.loads((model / "model.json").read_text("utf-8"))
    assert not old_files & {path.name for path in model.rglob("*")}
    assert not list(model.glob("looks-*")) and not after["field_profiles"]
    for digest in before["sites"][0]["digest"], before["calibrations"][0]["cases"]:
        assert digest not in json.dumps(after)
    assert numbers_in(before["calibrations"]) and not numbers_in(after["calibrations"])
    (ledger,) = Learner.load(model).model.ledgers.values()
    assert len(ledger.pictures) == 46
    assert not ledger.holds(leaving).any()

    # The sums have no direction, and no word, beyond those of the others.
    ours, theirs = (load_file(*one.glob("private/state-*")) for one in (model, never))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-3)
    for name in ours:
        assert torch.equal(ours[name] == 0, theirs[name] == 0)
    gram = square_of(ours[".gram"])[:-261, :-261]
    assert torch.linalg.matrix_rank(gram, rtol=1e-14) == 42 < len(gram)

    # The cache has the others' entries, and not a byte of the patient's.
    def entries(flag):
        with closing(sqlite3.connect(flag[1] / "medcl-cache.sqlite")) as store:
            return set(store.execute("SELECT key FROM items"))

    assert entries(cache[model]) == entries(cache[never]) != set()
    stored = b"".join(path.read_bytes() for path in cache[model][1].iterdir())
    assert not any(digest.encode() in stored for digest in leaving)

    # Until it is calibrated again, a screening model clears nobody.
    learner = Learner.load(model)
    answers = learner.predict(root / "synthetic-cases")
    assert "negative" not in set(answers["decision"])
    for path in table["image"][2:]:
        shutil.move(f"{path}.gone", path)
    assert learner.calibrate(site, where=others[1]).left_out
    assert learner.model.feature_profiles and learner.model.field_profiles


def test_a_private_model_keeps_nothing_exact(root, backbone, medcl, tmp_path):
    north, south = (root / f"synthetic-{one}" for one in ("clear", "soft"))
    model, own = tmp_path / "model", tmp_path / "own"
    flags = ["--backbone", backbone, "--pixels", 32, "--epsilon", 4, "--seed", 1]
    medcl("learn", model, north, *flags)
    first = Learner.load(model).model.sums(0)["class benign"]
    medcl("learn", model, south)
    medcl("learn", model, north, "--replace")
    saved, kept = (
        json.loads((model / "model.json").read_text("utf-8")),
        Learner.load(model).model,
    )
    assert not (first == kept.sums(0)["class benign"]).any()  # no seed makes the noise
    assert [site["epsilon"] for site in saved["sites"]] == [spent(4, 2), 4]
    assert not (saved["looks"] or saved["ledgers"] or saved["field_profiles"])
    for number, site in enumerate(saved["sites"]):
        noisy = kept.sums(number)
        assert site["counts"]["benign"] == noisy["class benign"][-1].round()
        assert site["training"]["images"] == noisy["gram"][-1].round()
        assert not (site["digest"] or site["training"]["seconds"])
    assert saved["history"][-1]["images"] == sum(saved["sites"][0]["counts"].values())

    for words, cause in [
        (["calibrate", model, north], "calibrate that"),
        (["learn", model, north, "--again"], "under --epsilon"),
        (["forget", model, north.name, "--cases", north], "knows no single case"),
        (["learn", own, north, *flags, "--limit", 9], "under --epsilon"),
        (["learn", own, north, *flags, "--method", "l2p"], "no differential privacy"),
    ]:
        assert cause in medcl(*words, status=2).err
    medcl("export", model, own)
    assert "Keep this copy" in medcl("calibrate", own, root / "synthetic-grainy").err
    medcl("export", own, tmp_path / "sent")
    assert not Learner.load(tmp_path / "sent").calibrations
    assert not list(tmp_path.glob("sent/looks-*"))


def test_a_private_run_resumes_without_new_noise(root, new, tmp_path):
    table = with_findings(table_of(root / "synthetic-clear"))
    options = {"findings": "dark,wide", "test_share": 0.3}
    first, again = new(epsilon=8), new(epsilon=8)
    for learner in first, again:
        learner.run([table], tmp_path, **options)
    assert torch.equal(first.method.weights, again.method.weights)
    assert first.model.sites[0].groups == (("dark", "wide"),)
    assert not any("flatter" in note for note in again.evaluate(table).info["notes"])
