"""Real processes federate over TLS on loopback, and get the simulation's models."""

import json
import multiprocessing
import os
import re
import shutil
import socket
import sqlite3
import sys
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest
import torch
from conftest import PRELOADED, edit_labels
from safetensors.torch import load_file
from test_format_1 import FIXTURE, NORTH, SOUTH, WEST, assert_answers

from medcl_nb import Learner, Site, federate, invite
from medcl_nb.apps.cli import main
from medcl_nb.data.phantoms import write_phantom_cases
from medcl_nb.federated.messages import pack, unpack
from medcl_nb.federated.network import flower
from medcl_nb.federated.network.invitations import read_invitation
from medcl_nb.models.checkpoints import write_tiny_checkpoint
from medcl_nb.models.text import write_tiny_text_checkpoint

PATIENCE = 300  # seconds; only a hang uses them up


def _medcl(words, screen):
    os.environ.update(MEDCL_PROGRESS="0", no_proxy="127.0.0.1")
    from flwr.superlink.servicer.fleet import fleet_handlers

    flower._HEARTBEAT = fleet_handlers.HEARTBEAT_MIN_INTERVAL = 3  # a kill shows sooner
    torch.set_num_threads(1)
    sys.stdout = sys.stderr = open(screen, "a", buffering=1, encoding="utf-8")
    sys.exit(main(words))


@dataclass
class Running:
    process: multiprocessing.Process
    screen: Path

    def says(self, text, times=1):
        end = time.monotonic() + PATIENCE
        while True:
            alive, said = self.process.is_alive(), self.screen.read_text("utf-8")
            if said.count(text) >= times:
                return
            assert alive and time.monotonic() < end, said
            time.sleep(0.05)

    def ends(self, status=0):
        self.process.join(PATIENCE)
        assert self.process.exitcode == status, self.screen.read_text("utf-8")
        return self.screen.read_text("utf-8")

    def kill(self):
        self.process.kill()
        self.process.join()


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Start a command in a process of its own, forked from one that has torch."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    forks, started = multiprocessing.get_context("forkserver"), []
    forks.set_forkserver_preload(PRELOADED)

    def run(*words):
        (screen := tmp_path / f"{len(started)}-{words[0]}.txt").touch()
        process = forks.Process(target=_medcl, args=[list(map(str, words)), screen])
        process.start()
        started.append(Running(process, screen))
        return started[-1]

    yield run
    for running in started:
        running.kill()


@pytest.fixture
def join(start, backbone):
    def run(name, sites, *flags, weights=backbone):
        invitation = f"hub/invitations/{name}.json"
        return start("join", invitation, name, *sites, "--backbone", weights, *flags)

    return run


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    one, two, three, four = (
        write_phantom_cases(folder / "all", 40, 32, seed).rename(folder / f"site{seed}")
        for seed in range(4)
    )
    return {"A": [one, two], "B": [three], "C": [four]}


def weights_of(folder):
    files = json.loads(Path(folder, "model.json").read_text("utf-8"))["files"]
    return load_file(Path(folder, files[""]))


def assert_simulated(tasks, method, **settings):
    """The centres' models are the simulation's. Gives its results."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    results = federate(list(tasks.values()), "simulated", method, **settings)
    torch.set_num_threads(threads)
    for number, name in enumerate(tasks, 1):
        expected = weights_of(f"simulated/centre-{number}")
        torch.testing.assert_close(weights_of(name), expected)
    return results


def test_three_centres_survive_two_kills_and_a_stranger(
    start, join, medcl, address, tasks, tiny, backbone
):
    text = write_tiny_text_checkpoint(Path("text").resolve())
    own = ["--text-columns", "itch,age", "--text-backbone", text]
    options = {"text_blocks": 2, "sgld_steps": 2}
    more = [f"--set={name}={value}" for name, value in options.items()]
    medcl("invite", "hub", "--address", address, "--centres", "A,B,C")
    a, b = (join(name, tasks[name], *own) for name in "AB")  # before the coordinator
    a.says("Waiting for the coordinator")
    hub = start("serve", "hub", "--method", "powderless", *tiny, *own, *more)
    b.says("Answered")
    b.kill()

    forged = json.loads(Path("hub/invitations/C.json").read_text("utf-8"))
    forged["key"] = read_invitation(invite("other", address, centres="C")["C"]).key
    Path("hub/invitations/stranger.json").write_text(json.dumps(forged), "utf-8")
    assert "turned this invitation away" in join("stranger", tasks["C"], *own).ends(2)
    hub.says("Turned away a caller")
    assert not Path("stranger/sent.log").exists()

    c = join("C", tasks["C"], *own)
    hub.says("Exchange 1, with A, B, C")
    a.says("Answered", times=2)  # this answer dies with the coordinator
    hub.kill()
    hub, b = start("serve", "hub"), join("B", tasks["B"], *own)
    for centre in a, b, c:
        assert "Clinical columns read: itch,age" in centre.ends()
    table = hub.ends()
    assert "Exchange 4, with A." in table and "Exchange 5" not in table
    assert "sent again" in Path("A/sent.log").read_text("utf-8")

    options |= {"backbone": backbone, "pixels": 32, "epochs": 2, "text_backbone": text}
    results = assert_simulated(tasks, "powderless", text_columns="itch,age", **options)
    for number, name in enumerate(tasks, 1):
        traffic = results.info["bytes_by_centre"][f"centre-{number}"]
        row = [name, len(tasks[name]), traffic["sent"], traffic["received"], "ok"]
        assert " ".join(map(str, row)) in " ".join(table.split())
        medcl("predict", name, tasks[name][-1] / "labels.csv", "--out", f"{name}.csv")
        assert (pd.read_csv(f"{name}.csv")["status"] == "ok").sum() == 40


def send_nan(invitation):
    """Be a centre with a broken update, and give what the coordinator says to it."""
    with flower.dialled(read_invitation(invitation)) as line:
        for _ in range(PATIENCE * 10):
            kind, content = line.receive() or ("", b"")
            if kind == "refused":
                return content.decode()
            if kind:
                line.reply(pack(unpack(content)[0], {"gram": torch.tensor(torch.nan)}))
            time.sleep(0.1)


def test_ridge_goes_on_past_the_late_the_killed_and_the_refused(
    start, join, medcl, address, tasks, tiny, backbone
):
    medcl("invite", "hub", "--address", address, "--centres", "A,B,broken")
    hub = start("serve", "hub", "--wait", "0", *tiny)
    a = join("A", tasks["A"])
    hub.says("Going on without B, broken")
    hub.says("Exchange 2, with A")
    a.kill()
    a = join("A", tasks["A"])  # the coordinator still counts it as connected

    assert "NaN" in send_nan("hub/invitations/broken.json")
    hub.says("Refused the update of broken: 'gram' holds NaN")
    other = write_tiny_checkpoint(Path("other").resolve(), seed=1)
    assert "another backbone" in join("B", tasks["B"], weights=other).ends(2)
    assert "another process" in medcl("serve", "hub", status=2).err
    medcl("invite", "hub", "--centres", "C")
    for centre in join("B", tasks["B"]), join("C", tasks["C"]), a:
        centre.ends()
    said = hub.ends(3)
    assert "refused: 'gram' holds NaN" in said and other not in said
    assert_simulated(tasks, "ridge", backbone=backbone, pixels=32, epochs=2)

    assert "has learned site0, site1" in join("A", tasks["A"]).ends()  # with no hub
    assert "began with site0" in join("A", tasks["B"]).ends(2)


@pytest.mark.parametrize("method, own", [("fedavg", {"rounds": 2}), ("powder", {})])
def test_a_simulation_is_repeated_from_its_model(
    start, join, medcl, address, tasks, backbone, method, own
):
    two = {name: tasks[name] for name in "AB"}
    settings = {"backbone": backbone, "pixels": 32, "epochs": 2} | own
    federate([tasks["C"]], "trial", method, **settings)
    medcl("invite", "hub", "--address", address, "--centres", "A,B,absent")
    hub = start("serve", "hub", "--from", "trial/centre-1", "--without", "absent")
    for centre in [join(name, sites) for name, sites in two.items()]:
        centre.ends()
    assert "left out" in hub.ends()
    assert_simulated(two, method, **settings)


@pytest.mark.parametrize("method", ["ridge", "powderless"])
def test_a_federation_of_format_1_ends_as_it_did(start, join, address, method):
    shutil.copytree(FIXTURE / f"unfinished/serve-{method}", ".", dirs_exist_ok=True)
    for name in "backbone", "text-backbone":
        shutil.copytree(FIXTURE / name, name)
    for path in Path("hub/federation.json"), *Path("hub/invitations").iterdir():
        moved = re.sub(r"127\.0\.0\.1:\d+", address, path.read_text("utf-8"))
        path.write_text(moved, "utf-8")  # to a port that is free
    text = ["--text-columns=itch,bleeds,age,region", "--text-backbone=text-backbone"]
    flags = text if method == "powderless" else []
    hub = start("serve", "hub")
    a = join("A", [SOUTH, WEST], *flags, weights="backbone")
    b = join("B", [NORTH], *flags, weights="backbone")
    for running in hub, a, b:
        running.ends()
    assert "sent again" in Path("A/sent.log").read_text("utf-8")
    for name in "AB":
        assert_answers(Path(name), f"serve-{method}-{name}")


def test_a_site_counts_once_when_its_centre_loses_its_folder(
    start, join, medcl, address, tasks, tiny, backbone
):
    medcl("invite", "hub", "--address", address, "--centres", "A,B,twin")
    hub, a = start("serve", "hub", "--wait", "0", *tiny), join("A", tasks["A"])
    hub.says("Exchange 2, with A")
    a.kill()
    shutil.rmtree("A")
    medcl("invite", "hub", "--centres", "A", "--renew")  # ends the old visit at once
    assert "would count twice" in join("twin", tasks["A"]).ends(2)
    a, b = join("A", tasks["A"]), join("B", tasks["B"])
    assert "site1 is already merged" in a.ends()
    b.ends()
    assert "A has sent the same site" in hub.ends(3)
    assert "gram" not in Path("A/sent.log").read_text("utf-8")
    two = {name: tasks[name] for name in "AB"}
    assert_simulated(two, "ridge", backbone=backbone, pixels=32, epochs=2)


def assert_pooled(centres, sites, backbone, **options):
    """The centres' models are the one that a single hospital would have learned."""
    pooled, table = Learner("ridge", backbone=backbone, pixels=32), sites[0] / "images"
    for site in sites:
        pooled.learn(site, **options)
    expected = pooled.predict(table).filter(like="p_")
    for name in centres:
        found = Learner.load(name).predict(table).filter(like="p_")
        pd.testing.assert_frame_equal(found, expected, atol=1e-6)


def test_three_centres_federate_securely_with_one_killed_midway(
    start, join, medcl, address, tasks, tiny, backbone
):
    lacking = Path(shutil.copytree(tasks["B"][0], "lacking"))
    edit_labels(lacking, lambda rows: rows[rows["label"] != "melanoma"])
    sites = tasks | {"B": [lacking]}
    medcl("invite", "hub", "--address", address, "--centres", "A,B,C")
    keys = {name: medcl("key", name).out.strip() for name in "ABC"}
    trust = ["--trust", ",".join(keys.values())]
    hub = start("serve", "hub", "--secure", *tiny)
    a, c = join("A", sites["A"], *trust), join("C", sites["C"])
    c.says("Answered")  # its hello, by which the others mask
    c.kill()
    b = join("B", sites["B"], "--secure")
    for centre in a, b:
        centre.says("Answered", times=2)  # their masked sums
    join("C", sites["C"]).ends()

    assert "Fewer than 3 centres have melanoma" in a.ends()
    assert f"'C' has the key {keys['C']}" in b.ends()
    said = hub.ends()
    assert "C dropped out. Starting again with fresh masks" in said
    assert said.count("Masking among A, B, C") == 2
    assert_pooled("ABC", sum(sites.values(), []), backbone)
    assert "melanoma" in Learner.load("B").classes
    for name in "ABC":
        sent = Path(name, "sent.log").read_text("utf-8")
        assert set(re.findall(r"numbers: (\w+)", sent)) == {"none", "masked"}
        assert "counts" not in sent

    assert "needs 3 centres" in medcl("serve", "hub", "--forget", "C", status=2).err
    assert "expose A" in medcl("serve", "hub", "--update", "A", status=2).err


def cached_pictures():
    with closing(sqlite3.connect("cache/medcl-cache.sqlite")) as store:
        return set(store.execute("SELECT picture FROM owners"))


def test_one_centre_takes_out_a_patient_and_another_leaves(
    start, join, medcl, address, tasks, tiny, backbone
):
    own = Path(shutil.copytree(tasks["A"][0], "own"))
    sites, cached = tasks | {"A": [own]}, ["--cache", "cache"]
    medcl("invite", "hub", "--address", address, "--centres", "A,B,C")
    hub = start("serve", "hub", *tiny)
    assert "not secure" in join("C", sites["C"], "--secure").ends(2)
    assert not Path("C/sent.log").exists()
    others = [join(name, sites[name]) for name in "BC"]
    for running in join("A", [own], *cached), *others, hub:
        running.ends()
    medcl("calibrate", "B", *sites["B"], "--risk", "0.5")
    before = {path.name for path in Path().glob("A/**/*-*.safetensors")}
    pictures = cached_pictures()

    cases = Site.open(own).cases.query("split == 'train'")
    gone = cases[cases["patient"] == cases["patient"].iloc[0]]
    edit_labels(own, lambda rows: rows[~rows["image"].isin(gone["image"])])
    hub = start("serve", "hub", "--update", "A", "--forget", "C")
    hub.says("Serving")
    a, b = join("A", [own], "--replace", *cached), join("B", sites["B"])
    assert "Purged the cache" in a.ends() and "Calibrate it again" in b.ends()
    assert re.search(r"C +0 .* forgotten", hub.ends())
    assert_pooled("AB", [own, *sites["B"]], backbone)
    assert len(list(Path("hub/private/updates").iterdir())) == 2
    assert before.isdisjoint(path.name for path in Path("A").rglob("*"))
    assert len(pictures - cached_pictures()) == len(gone)
    history = Learner.load("A").model.history
    assert [change.action for change in history] == ["learned", "replaced"]
