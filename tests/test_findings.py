"""Several findings per image, through the whole product."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from medcl_nb import InputError, Learner, Results, Site, compare, federate
from medcl_nb.data.phantoms import write_phantom_findings

NAMES = ["Crust", "Halo", "Satellite"]
SHARES = [f"p_{name}" for name in NAMES]


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    folder = tmp_path_factory.mktemp("findings")
    columns, cells, _ = write_phantom_findings(folder, images=50, size=32)
    return [
        Site.open(columns, findings="Crust,Halo", test_share=0.3),
        Site.open(cells, separator="|", test_share=0.3),
    ]


@pytest.fixture(scope="module")
def tiny(backbone):
    return {"backbone": backbone, "pixels": 32}


@pytest.fixture(scope="module")
def run(sites, tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return Learner(**tiny).run(sites, out), out


@pytest.fixture
def learner(run):
    return Learner.load(run[1] / "model")


def answers(learner, sites, **options):
    return learner.predict(list(sites[1].cases["path"][:12]), **options)


def test_unknown_findings_teach_nothing_in_any_order(sites, tiny, learner):
    both = answers(learner, sites)
    second = Learner(**tiny).learn(sites[1])
    alone = answers(second, sites)
    assert np.allclose(both["p_Satellite"], alone["p_Satellite"], atol=1e-8)
    assert not np.allclose(both["p_Halo"], alone["p_Halo"], atol=1e-2)
    turned = answers(second.learn(sites[0]), sites)
    assert np.allclose(both[SHARES], turned[SHARES], atol=1e-8)


def test_the_files_of_a_run_give_scikit_learns_scores(run):
    results, out = run
    content = json.loads((out / "results.json").read_text("utf-8"))
    table = pd.read_csv(out / "predictions.csv").query("stage == 2")
    scores = {"auroc": roc_auc_score, "average_precision": average_precision_score}
    for key, score in scores.items():
        for name in NAMES:
            known = table.dropna(subset=f"true_{name}").groupby("site")
            each = [score(one[f"true_{name}"], one[f"p_{name}"]) for _, one in known]
            assert content[key][name] == pytest.approx(np.mean(each))
    assert content["mean_auroc"] == pytest.approx(np.mean([*results.auroc.values()]))
    assert Results.load(out).auroc == results.auroc and content["faa"] is None


def test_each_finding_keeps_an_operating_point_of_its_own(sites, learner, tmp_path):
    learner.calibrate(sites[1], positive="halo", sensitivity=0.8)
    points = learner.calibrate(sites[1], sensitivity="Crust=0.6").points
    assert [one.sensitivity for one in points] == [0.6, 0.8]
    learner.export(tmp_path / "export")
    table = answers(Learner.load(tmp_path / "export"), sites)
    fit = table[table["decision"] != "review"]
    for name, point in zip(["Crust", "Halo"], points, strict=True):
        positive = fit[f"p_{name}"] >= point.per_image
        assert positive.equals(fit[f"decision_{name}"] == "positive") and positive.any()
    assert "decision_Satellite" not in table

    results = learner.evaluate(sites[1], tmp_path / "test", missed=True)
    rows = results.predictions.query("true_Halo == 1 and decision != 'review'")
    found = results.screening[sites[1].name]["Halo"]["sensitivity"]
    assert found == pytest.approx((rows["decision_Halo"] == "positive").mean())
    learner.card(tmp_path / "card.html", results)
    card = (tmp_path / "card.html").read_text("utf-8")
    assert f"{results.auroc['Halo']:.3f}" in card and "set to find 60%" in card

    learner.forget(sites[0].name)
    assert set(answers(learner, sites)["decision_Halo"]) == {"review"}


def test_what_findings_cannot_do_is_said_at_once(sites, tiny, learner):
    for attempt, words in [
        (lambda: Learner("uniprompt", **tiny).learn(sites[0]), "not findings"),
        (lambda: learner.explain("nowhere"), "explain serves classes"),
        (lambda: learner.audit("nowhere"), "audit serves classes"),
        (lambda: learner.calibrate(sites[1], 0.2), "findings take --sensitivity"),
        (lambda: learner.calibrate(sites[0], positive="Satellite"), "there are 0"),
        (lambda: learner.calibrate(sites[1], sensitivity="Hallo=0.9"), "mean 'Halo'"),
    ]:
        with pytest.raises(InputError, match=words):
            attempt()


def test_a_federation_learns_what_one_learner_does(sites, tiny, run, tmp_path):
    results = federate([[sites[0]], [sites[1]]], tmp_path, **tiny)
    ours = run[0].predictions.query("stage == 2")
    assert np.allclose(results.predictions[SHARES], ours[SHARES], atol=1e-6)


def test_a_comparison_pools_its_folds(sites, tiny, tmp_path):
    comparison = compare(sites, "ridge", out=tmp_path, folds=2, **tiny)
    table = pd.concat([one.results.predictions for one in comparison.runs])
    pooled = Results(table, comparison.runs[0].results.info)
    assert comparison.table["mean_auroc"][0] == pytest.approx(pooled.mean_auroc)
    assert "faa" not in comparison.table
