"""Simulated federations and clinical fields, through the command line."""

import json
import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from conftest import edit_labels

from medcl_nb import Learner, Results, Site, federate
from medcl_nb.data.phantoms import (
    write_phantom_cases,
    write_phantom_masks,
    write_phantom_sites,
)
from medcl_nb.federated.centre import Centre
from medcl_nb.federated.coordinator import Coordinator
from medcl_nb.federated.messages import pack, unpack
from medcl_nb.federated.privacy.secure_aggregation import looks_uniform, opened
from medcl_nb.federated.privacy.secure_coordinator import SecureCoordinator
from medcl_nb.learning.model import loader_for
from medcl_nb.methods.registry import FEDERATED
from medcl_nb.models.text import write_tiny_text_checkpoint

SECRETS = ["secretive", "patient-", "case-0", ".png", "synthetic-"]


@pytest.fixture
def noted(sites):
    """The three sites, each with a column of clinical notes."""
    for site in sites:
        edit_labels(site, note=lambda rows: [f"secretive {n % 3}" for n in rows.index])
    return sites


def leaks(message, pictures):
    """What a message gives away: words, or a run of some image's pixels."""
    text = message.decode("latin-1").lower()
    found = [word for word in SECRETS if word in text]
    header, tensors = unpack(message)
    found += sorted(
        header.keys() - {"format", "terms", "task", "round", "tasks", "counts"}
    )
    values = [value.float().flatten().numpy() for value in tensors.values()]
    numbers = np.concatenate([np.zeros(0, np.float32), *values])
    rows = pictures.reshape(-1, pictures.shape[-1])
    held = np.isin(rows, numbers).all(axis=1)
    return found + ["pixels"] * bool(held.any())


@pytest.mark.parametrize("method", sorted(FEDERATED.keys() - {"powderless-local"}))
def test_no_message_holds_an_image_a_name_or_a_note(
    method, noted, backbone, text_backbone, tmp_path, monkeypatch
):
    messages, answer = [], Centre.answer

    def recorded(centre, offer):
        messages.extend([offer, answer(centre, offer)])
        return messages[-1]

    monkeypatch.setattr(Centre, "answer", recorded)
    monkeypatch.setattr(Results, "save", lambda *_: None)  # reports take time
    chosen = {"backbone": backbone, "pixels": 32, "text_columns": "note", "limit": 8}
    if method != "fed-ridge":
        chosen |= {"text_backbone": text_backbone, "epochs": 1}
    if "rounds" in Learner(method, **chosen).settings:
        chosen |= {"rounds": 1}
    out = tmp_path / "out"
    results = federate([noted[:2], noted[2:]], out, method, test_share=0.3, **chosen)
    assert results.bytes == sum(map(len, messages))

    learner = Learner.load(out / "centre-1")
    cases = pd.concat(Site.open(site).cases for site in noted)
    (batch,) = loader_for(learner.model, None).batches(cases, len(cases))
    pictures = batch.images.contiguous().numpy()
    assert not [leak for message in messages for leak in leaks(message, pictures)]
    assert not any(str(tmp_path.parent).encode() in message for message in messages)
    telling = pack({"note": cases["image"].iloc[0]}, {"x": batch.images[3]})
    assert leaks(telling, pictures) == ["case-0", ".png", "note", "pixels"]

    said = learner.predict(noted[0] / "labels.csv", site="synthetic-clear")
    tested = results.predictions.query("site == 'synthetic-clear'")
    again = said.set_index("image").loc[tested["image"], "p_benign"]
    np.testing.assert_allclose(again, tested["p_benign"], atol=1e-4)


@pytest.mark.parametrize("method", sorted(FEDERATED))
def test_the_paper_profile_keeps_the_papers_loss(method, backbone, text_backbone):
    chosen = {"backbone": backbone, "pixels": 32, "text_columns": "note"}
    if method != "fed-ridge":
        chosen |= {"text_backbone": text_backbone}
    if method.startswith("powder") or method == "fed-cprompt":
        chosen |= {"text_blocks": 2}
    settings = Learner(method, profile="paper", **chosen).settings
    papers = {"branch_losses": False, "smoothing": 0, "sgld_steps": 100, "pull": 1000}
    assert all(settings.get(name, value) == value for name, value in papers.items())


def test_the_paper_profile_federates_with_qwen3(noted, backbone, tmp_path):
    chosen = {"backbone": backbone, "pixels": 32, "epochs": 1, "limit": 4}
    chosen |= {"text_backbone": write_tiny_text_checkpoint(tmp_path / "text", "qwen3")}
    chosen |= {"text_columns": "note", "text_blocks": 3, "sgld_steps": 2}
    results = federate(
        [noted[:2], noted[2:]],
        tmp_path / "out",
        "powderless",
        profile="paper",
        test_share=0.3,
        **chosen,
    )
    assert len(results.by_task) == 3
    np.testing.assert_array_less(0, results.predictions["p_unknown"])


def test_a_federation_resumes_and_counts_nothing_twice(
    medcl, sites, tiny, tmp_path, monkeypatch
):
    a, b, c = sites
    words = ["federate", "--centre", f"{a},{b}", "--centre", c, "--pace", "1,3", *tiny]
    words += ["--method", "powderless", "--test-share", "0.3", "--limit", "8", "--out"]
    assert "bytes sent" in medcl(*words, tmp_path / "unbroken").out

    save, saves = Coordinator._save, []

    def stop_at_every_third(coordinator):
        saves.append(coordinator.merges)
        if len(saves) % 3 == 0:
            raise KeyboardInterrupt
        save(coordinator)

    with monkeypatch.context() as patch:
        patch.setattr(Coordinator, "_save", stop_at_every_third)
        for _ in range(2):
            medcl(*words, tmp_path / "stopped", status=130)
    medcl(*words, tmp_path / "stopped")
    one, other = (Results.load(tmp_path / name) for name in ("unbroken", "stopped"))
    pd.testing.assert_frame_equal(one.predictions, other.predictions, check_exact=True)
    assert one.bytes == other.bytes
    assert {"centre", "p_unknown", "refer"} <= set(one.predictions)
    assert "sent again" in (tmp_path / "stopped/centre-1/sent.log").read_text("utf-8")
    saved = json.loads((tmp_path / "stopped/results.json").read_text("utf-8"))
    assert (saved["fa"], saved["fece"]) == (one.fa, one.fece)

    model = tmp_path / "stopped/centre-2"
    assert "only with them" in medcl("learn", model, a, status=2).err
    changed = medcl(*words, tmp_path / "stopped", "--lr", "0.1", status=2)
    assert "holds another run" in changed.err


def test_a_model_says_which_head_answers(medcl, tiny, tmp_path):
    names = "north/2024", "south/2024", "west"
    a, b, c = (
        Path(shutil.move(write_phantom_cases(tmp_path, 64, 32, seed), tmp_path / name))
        for seed, name in enumerate(names)
    )
    edit_labels(b, lambda rows: rows[rows["label"] != "melanoma"])
    edit_labels(c, label=lambda rows: rows["label"].str.upper())
    out, centres = tmp_path / "out", ["--centre", f"{a},{b}", "--centre", c]
    own = ["--test-share", "0.4", "--set", "all_classes=false"]
    medcl("federate", *centres, *tiny, *own, "--out", out)
    assert len(Results.load(out).classes) == 4

    model = Learner.load(out / "centre-1", "ridge")
    (note,) = model.evaluate(c, all=True).info["notes"]
    assert "head of south-2024" in note and "melanoma count as wrong" in note
    assert model.evaluate(a).predictions["p_melanoma"].all()  # found by its images
    said = medcl("predict", out / "centre-1", c / "images", "--out", tmp_path / "p.csv")
    assert "head of south-2024" in said.err
    assert "other centres" in medcl("rollback", out / "centre-1", status=2).err


def with_findings(sites):
    for site in sites:
        edit_labels(
            site,
            lambda rows: rows.assign(Mass=(rows.pop("label") == "benign") * 1),
            Tube=lambda rows: [(1, 0, 0, -1)[row % 4] for row in rows.index],
        )
    return {"findings": "Mass,Tube"}


@pytest.mark.parametrize("kind", ["grades", "findings", "masks", "fedavg"])
def test_the_coordinator_gets_noise_and_the_centres_the_plain_model(
    kind, backbone, tmp_path, monkeypatch
):
    write = write_phantom_masks if kind == "masks" else write_phantom_sites
    sites, chosen = write(tmp_path, 16, 32), {"backbone": backbone, "pixels": 32}
    for site in sites:
        edit_labels(
            site,
            split=["train"] * 12 + ["test"] * 4,
            patient=lambda rows: rows["image"],
            platelets=lambda rows: 150_001 + 9_973 * rows.index,
        )
    chosen |= {
        "grades": lambda: {"grades": "benign,malignant", "text_columns": "platelets"},
        "findings": lambda: with_findings(sites),
        "masks": lambda: {"mask_column": "mask"},
        "fedavg": lambda: {"method": "fedavg", "rounds": 2, "epochs": 2},
    }[kind]()
    heard, accept = [], SecureCoordinator.accept

    def recorded(coordinator, answers):
        heard.append(unpack(answers["centre-1"]))
        return accept(coordinator, answers)

    monkeypatch.setattr(SecureCoordinator, "accept", recorded)
    monkeypatch.setattr(Results, "save", lambda *_: None)
    plain, secure = (
        federate(sites, tmp_path / str(secure), secure=secure, **chosen)
        for secure in (False, True)
    )
    pd.testing.assert_frame_equal(
        secure.predictions, plain.predictions, rtol=0, atol=1e-8
    )
    assert kind == "fedavg" or secure.bytes < 1.1 * plain.bytes

    seeds = [bytes.fromhex(header["seed"]) for header, _ in heard if "seed" in header]
    masked = [tensors.pop("masked") for _, tensors in heard if tensors]
    assert masked and not any(tensors or "counts" in said for said, tensors in heard)
    for words, seed in zip(masked, seeds, strict=True):
        assert looks_uniform(opened(words.numpy().view(np.uint64), [seed]))


def test_a_finding_that_few_centres_label_is_pooled_but_not_securely(
    medcl, sites, tiny, backbone, tmp_path
):
    options = with_findings(sites) | {"test_share": 0.3}
    edit_labels(sites[0], lambda rows: rows.drop(columns="Tube"))
    federate(sites, tmp_path / "plain", backbone=backbone, pixels=32, **options)
    pooled = Learner("ridge", backbone=backbone, pixels=32)
    pooled.run(sites, **options)
    ours, expected = (
        model.predict(sites[0] / "images")[["p_Mass", "p_Tube"]]
        for model in (Learner.load(tmp_path / "plain/centre-1"), pooled)
    )
    np.testing.assert_allclose(ours, expected, atol=1e-6)

    words = [word for site in sites for word in ("--centre", site)]
    words += ["--findings", "Mass,Tube", "--test-share", 0.3, "--secure", *tiny]
    said = medcl("federate", *words, "--out", tmp_path / "secure", status=2).err
    assert "'tube' needs 3 centres, and has centre-2, centre-3" in said
    assert "masked" not in (tmp_path / "secure/centre-2/sent.log").read_text("utf-8")


def test_a_private_federation_spends_once_however_often_it_is_stopped(
    medcl, sites, tiny, tmp_path, monkeypatch
):
    out, words = tmp_path / "out", [one for site in sites for one in ("--centre", site)]
    words += ["--epsilon", 8, "--secure", "--test-share", 0.3, *tiny, "--out", out]
    with monkeypatch.context() as patch:
        patch.setattr(Coordinator, "_save", Mock(side_effect=KeyboardInterrupt))
        assert medcl("federate", *words, status=130).err.count("spent ε = 8") == 3
    assert "spent" not in medcl("federate", *words).err
    marks = re.findall(r'"mark": "\w+"', (out / "centre-1/sent.log").read_text("utf-8"))
    assert len(marks) == 2 and marks[0] == marks[1]  # the same numbers, masked twice
    model = Learner.load(out / "centre-1").model
    assert [(site.epsilon, site.digest) for site in model.sites] == [(8, "")]
    assert not (model.feature_profiles or model.ledgers)
    assert [one.images for one in model.history] == [model.sites[0].images]


def test_a_text_backbone_without_text_is_not_ignored_silently(
    medcl, sites, tiny, text_backbone, tmp_path
):
    words = ["--method", "powder", "--text-backbone", text_backbone, "--limit", 4]
    said = medcl("learn", tmp_path / "model", sites[0], *tiny, *words).err
    assert "is not used without --text-columns" in said


def test_changed_fields_are_refused_before_the_first_merge(
    medcl, noted, tiny, tmp_path, monkeypatch
):
    words = ["federate", "--centre", noted[0], *tiny, "--text-columns", "note"]
    words += ["--test-share", "0.3", "--out", tmp_path / "out"]
    with monkeypatch.context() as patch:
        patch.setattr(Coordinator, "_save", Mock(side_effect=KeyboardInterrupt))
        medcl(*words, status=130)
    edit_labels(noted[0], note="corrected")
    assert "clinical fields" in medcl(*words, status=2).err


@pytest.mark.parametrize(
    "more, cause",
    [
        (["--method", "uniprompt"], "not a federated method"),
        (["--pace", "1"], "one for each centre"),
        (["--secure"], "needs 3 centres or more"),
        (["--secure", "--method", "powderless"], "needs each centre's own update"),
        (["--text-columns", "itch"], "no clinical column 'itch'"),
        (["--test-share", "0"], "test split is empty"),
    ],
)
def test_mistakes_are_named(more, cause, medcl, sites, tiny, tmp_path):
    centres = ["--centre", sites[0], "--centre", sites[1]]
    said = medcl(
        "federate", *centres, *tiny, *more, "--out", tmp_path / "out", status=2
    )
    assert cause in said.err


@pytest.mark.parametrize("method", ["ridge", "powderless"])
def test_one_hospital_learns_from_images_and_fields(
    method, medcl, tiny, text_backbone, tmp_path
):
    site = write_phantom_cases(tmp_path, images=64, size=32)
    edit_labels(site, finding=lambda rows: "looks like " + rows["label"])
    flags = ["--method", method, "--text-columns", "itch,region,finding", *tiny]
    flags += ["--text-backbone", text_backbone] * (method == "powderless")
    said = medcl("learn", tmp_path / "model", site, *flags)
    assert re.findall(r"column '(\w+)' gives the label away", said.err) == ["finding"]
    for path in (tmp_path / "model").rglob("*.*"):
        assert b"looks like" not in path.read_bytes(), path

    image, out = "images/case-0000.png", tmp_path / "said.csv"
    rows = [
        (image, "yes", "épaule, 背部", "long " * 400),
        (image, "yes", "épaule, 背部", "long " * 400 + "melanoma"),
        (image, "", "", ""),
        ("", "yes", "back", ""),
    ]
    table = pd.DataFrame(rows, columns=["image", "itch", "region", "finding"])
    table.to_csv(site / "new.csv", index=False)
    medcl("predict", tmp_path / "model", site / "new.csv", "--out", out)
    said = pd.read_csv(Path(out))
    assert list(said["basis"]) == [*["image and text"] * 2, "image only", "text only"]
    assert said["p_melanoma"].nunique() == 4  # the end of a long text counts too
