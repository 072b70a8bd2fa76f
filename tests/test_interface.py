"""Programs written against the first release keep working.

tests/fixtures/interface.json holds what that release offered. Never regenerate
it. The interface may grow: only a removal, a new order of positional arguments
or a new required argument fails.
"""

import argparse
import inspect
import json
import pkgutil
from pathlib import Path

import papermill
import pytest

import medcl_nb
from medcl_nb import Learner, Site
from medcl_nb.apps.flags import make_parser

FIXTURES = Path(__file__).parent / "fixtures"
EXPERIMENTS = Path(__file__).parent.parent / "nbs/experiments"
PINNED = json.loads((FIXTURES / "interface.json").read_text("utf-8"))


def call_of(function):
    """How `function` can be called."""
    found = {"positional": [], "keywords": [], "required": [], "open": False}
    for name, one in inspect.signature(function).parameters.items():
        if one.kind is one.VAR_KEYWORD:
            found["open"] = True
        elif one.kind is not one.VAR_POSITIONAL and name != "self":
            if one.kind is not one.KEYWORD_ONLY:
                found["positional"].append(name)
            if one.kind is not one.POSITIONAL_ONLY:
                found["keywords"].append(name)
            if one.default is one.empty:
                found["required"].append(name)
    return found


def commands():
    """Each command's positional arguments and flags, with how many words each takes."""
    (parsers,) = (one.choices for one in make_parser()._actions if one.choices)
    return {name: words_of(parser) for name, parser in parsers.items()}


def words_of(parser: argparse.ArgumentParser):
    named = [one for one in parser._actions if one.option_strings]
    return {
        "positional": [one.nargs for one in parser._actions if one not in named],
        "flags": {flag: one.nargs for one in named for flag in one.option_strings},
        "required": [one.option_strings[0] for one in named if one.required],
    }


def keys_of(value, above=""):
    """The paths of all keys in nested JSON."""
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, above)}
    if not isinstance(value, dict):
        return set()
    below = (keys_of(item, f"{above}{key}/") for key, item in value.items())
    return {above + key for key in value}.union(*below)


def use_everything(folder):
    """The objects that a user gets, and the keys and columns of the files."""
    stored = FIXTURES / "format-1"
    north, south, west = (stored / "sites" / n for n in ("north", "south", "west"))
    tiny = {"backbone": stored / "backbone", "pixels": 32}
    learner = Learner(text_columns="itch,age", **tiny)
    results = learner.run([south, west], folder / "run", test_share=0.3, by="region")
    calibration = learner.calibrate(north, 0.4, out=folder / "run/model")
    learner.evaluate(north, folder / "evaluate", all=True)
    learner.predict(stored / "sites/cases.csv", folder / "predict.csv")
    medcl_nb.federate([south, west], folder / "federate", test_share=0.3, **tiny)
    comparison = medcl_nb.compare(
        [south, west], methods="ridge", out=folder / "compare", test_share=0.3, **tiny
    )
    (explanation,) = learner.explain(north / "images/case-0000.png", grid=3)
    objects = [learner, results, calibration, comparison, explanation, Site.open(north)]
    objects.append(learner.method.backbone)
    outputs = {"check": sorted(keys_of(medcl_nb.check([north])))}
    for name in "run", "evaluate", "federate":
        saved = json.loads((folder / name / "results.json").read_text("utf-8"))
        outputs[f"{name}/results.json"] = sorted(keys_of(saved))
    manifest = json.loads((folder / "run/model/model.json").read_text("utf-8"))
    outputs["model.json"] = sorted(keys_of(manifest))
    tables = [f"{name}/predictions.csv" for name in ("run", "evaluate", "federate")]
    for name in "predict.csv", "compare/table.csv", *tables:
        outputs[name] = (folder / name).read_text("utf-8-sig").split("\n")[0].split(",")
    return {type(one).__name__: one for one in objects}, outputs


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    return use_everything(tmp_path_factory.mktemp("interface"))


def assert_callable_as(function, then, name):
    now = call_of(function)
    assert now["positional"][: len(then["positional"])] == then["positional"], name
    assert now["open"] or not set(then["keywords"]) - set(now["keywords"]), name
    assert not set(now["required"]) - set(then["required"]), name


def test_every_call_still_works():
    assert set(PINNED["all"]) <= set(medcl_nb.__all__)
    for name, then in PINNED["calls"].items():
        assert_callable_as(pkgutil.resolve_name(name), then, name)


def test_objects_keep_their_attributes_and_methods(used):
    for kind, members in PINNED["objects"].items():
        for name, then in members.items():
            member = getattr(used[0][kind], name)
            if then:
                assert_callable_as(member, then, f"{kind}.{name}")
    for kind, names in PINNED["attributes"].items():
        found = getattr(medcl_nb, kind)
        declared = {*dir(found), *getattr(found, "__dataclass_fields__", ())}
        assert not set(names) - declared, kind


def test_files_keep_their_keys_and_columns(used):
    for name, then in PINNED["outputs"].items():
        assert [key for key in used[1][name] if key in then] == then, name


def test_commands_keep_their_flags():
    found = commands()
    for name, then in PINNED["commands"].items():
        now = found[name]
        assert now["positional"] == then["positional"], name
        assert not then["flags"].items() - now["flags"].items(), name
        assert not set(now["required"]) - set(then["required"]), name


def test_experiments_keep_their_parameters():
    for name, then in PINNED["experiments"].items():
        now = papermill.inspect_notebook(str(EXPERIMENTS / f"{name}.ipynb"))
        assert not set(then) - set(now), name


def test_methods_keep_their_settings():
    tiny = {"backbone": FIXTURES / "format-1/backbone", "pixels": 32}
    for name, then in PINNED["settings"].items():
        assert not set(then) - set(Learner(name, **tiny).settings), name
