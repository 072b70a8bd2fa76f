"""A real model behind a real port on loopback, and its page in a real browser."""

import base64
import logging
import os
import shutil
import signal
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx
import pandas as pd
import pytest

from medcl_nb import Learner, invite
from medcl_nb.apps.service import hosting as module
from medcl_nb.apps.service.desk import Desk, Upload
from medcl_nb.apps.service.hosting import hosting
from medcl_nb.data.phantoms import write_phantom_masks, write_phantom_sites
from medcl_nb.data.volume_phantoms import write_phantom_volumes
from medcl_nb.federated.network.invitations import tls_file

TOKEN = "a-token-for-these-tests"
QUIET = """--disable-gpu --disable-quic --no-first-run --disable-sync
    --disable-background-networking --disable-component-update""".split()


@pytest.fixture(scope="module")
def clinic(tmp_path_factory, backbone):
    """A folder with two sites, and a model that screens at the first."""
    root = tmp_path_factory.mktemp("host")
    for name, site in zip("ab", write_phantom_sites(root, 60, 32), strict=False):
        site.rename(root / name)
    learner = Learner(backbone=backbone, pixels=32, width=32).learn(root / "a")
    learner.calibrate(root / "a", 0.3, positive="malignant", sensitivity=0.7)
    learner.save(root / "model")
    return root


def assert_same(row, expected):
    assert list(row) == list(expected.index)
    for name, cell in expected.drop("image").items():
        wanted = pytest.approx(cell, abs=1e-4) if isinstance(cell, float) else cell
        assert row[name] is None if pd.isna(cell) else row[name] == wanted, name


def test_each_client_gets_its_own_row_while_the_model_changes(clinic, tmp_path, caplog):
    folder = shutil.copytree(clinic / "model", tmp_path / "model")
    files = [*sorted(clinic.glob("a/images/*"))[:5], tmp_path / "cut.png"]
    files[-1].write_bytes(files[0].read_bytes()[:200])
    learner = Learner.load(folder)
    before, after = learner.predict(files), learner.learn(clinic / "b").predict(files)
    caplog.clear()

    def ask(number):
        if number == 12:
            learner.save(folder)
        upload = "Jane Doe.png", files[number % 6].read_bytes()
        return client.post("/predict", files={"image": upload})

    with (
        caplog.at_level(logging.INFO),
        hosting(folder, listen="127.0.0.1:0") as url,
        httpx.Client(base_url=url, timeout=120, trust_env=False) as client,
        ThreadPoolExecutor(4) as clients,
    ):
        first = client.get("/health").json()["version"]
        responses = [*clients.map(ask, range(24)), ask(24)]
    versions = [response.headers["Model-Version"] for response in responses]
    assert versions[0] == first != versions[-1]
    for number, response in enumerate(responses):
        expected = before if versions[number] == first else after
        assert_same(response.json(), expected.iloc[number % 6])
        assert response.status_code == (422 if number % 6 == 5 else 200)
        assert response.json()["image"] == "Jane Doe.png"
    assert "The model has changed" in caplog.text and "Jane" not in caplog.text
    assert "uvicorn.access" not in {record.name for record in caplog.records}


def test_a_mask_comes_as_its_file(backbone, tmp_path):
    site = write_phantom_masks(tmp_path, 8, 32)[0]
    learner = Learner(backbone=backbone, pixels=32).learn(site, out=tmp_path / "model")
    file, desk = next(site.glob("images/*")), Desk(tmp_path / "model")
    row, _ = desk.row(Upload(file.read_bytes()))
    written = learner.predict(file, tmp_path / "rows.csv")["mask"][0]
    assert (
        base64.b64decode(row["mask"].partition(",")[2])
        == (tmp_path / written).read_bytes()
    )
    page = desk.page(Upload(file.read_bytes()), explain=True)
    assert row["mask"] in page and 'id="influence"' not in page


def test_a_volume_is_answered_and_no_explanation_is_offered(backbone, tmp_path):
    site = write_phantom_volumes(tmp_path, volumes=6, side=16)[0]
    learner = Learner(backbone=backbone, pixels=32, width=16, slices=2)
    learner.learn(site / "classes.csv", out=tmp_path / "model")
    file, desk = next(site.glob("scans/*")), Desk(tmp_path / "model")
    upload = Upload(file.read_bytes(), file.name)
    assert_same(desk.row(upload)[0], learner.predict(file).iloc[0])
    page = desk.page(upload)
    assert 'id="scores"' in page and 'id="explain"' not in page


def test_clinical_fields_count_with_the_image_or_alone(backbone, clinic, tmp_path):
    table = pd.read_csv(clinic / "a/labels.csv")[:24]
    table["age"] = table["label"].map({"benign": 30, "malignant": 70}) + table.index
    learner = Learner(backbone=backbone, pixels=32, width=16, text_columns=["age"])
    learner.learn(table, images=clinic / "a", out=tmp_path)
    asked = pd.DataFrame({"image": [table["image"][0], ""], "age": [80, 35]})
    expected, desk = learner.predict(asked, images=clinic / "a"), Desk(tmp_path)
    content = (clinic / "a" / table["image"][0]).read_bytes()
    assert_same(desk.row(Upload(content, "", {"Age": "80"}))[0], expected.iloc[0])
    assert_same(desk.row(Upload(None, "", {"age": "35"}))[0], expected.iloc[1])


def test_the_command_serves_https_until_it_is_terminated(clinic, medcl, tmp_path):
    invite(tmp_path, "127.0.0.1:9092", centres="north")  # for its certificate
    pem = tls_file(tmp_path)
    trust = ssl.create_default_context(cafile=pem)
    statuses = []

    def visit(url):
        try:
            for token in "wrong", TOKEN:
                asked = {"headers": {"Authorization": f"Bearer {token}"}}
                found = httpx.get(
                    f"{url}/health", verify=trust, trust_env=False, **asked
                )
                statuses.append(found.status_code)
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    def hear(line):
        threading.Thread(target=visit, args=[line.split()[3].rstrip(".")]).start()

    with mock.patch.object(module, "say", hear), mock.patch.dict(os.environ):
        os.environ["MEDCL_TOKEN"] = TOKEN
        medcl("host", clinic / "model", "--listen", "127.0.0.1:0", "--certificate", pem)
    assert statuses == [401, 200]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the path")
def test_a_clinician_drops_an_image(clinic):
    from playwright.sync_api import expect, sync_playwright

    file = sorted(clinic.glob("a/images/*"))[0]
    row = Learner.load(clinic / "model").predict(file).iloc[0]
    name, requested, errors = "<img src=x onerror=alert(1)>.png", [], []
    expect.set_options(timeout=60_000)
    drop = """([name, bytes]) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
        window.dispatchEvent(new DragEvent("drop", {dataTransfer}));
    }"""
    with (
        hosting(clinic / "model", listen="127.0.0.1:0", token=TOKEN, max_mb=0.1) as url,
        sync_playwright() as driver,
        driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=QUIET
        ) as browser,
    ):
        page = browser.new_page()
        page.on("request", lambda request: requested.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        page.fill("#token", TOKEN)
        page.click("text=Continue")
        expect(page.locator("#drop")).to_be_visible()
        result = page.locator("#result")

        page.evaluate(drop, [name, list(file.read_bytes())])
        expect(result).to_contain_text(f"Decision: {row['decision']}")
        expect(result).to_contain_text(f"{row['p_malignant']:.1%}")
        expect(result.locator("h2")).to_have_text(name)
        page.click("#explain")
        expect(page.locator("#influence")).to_be_visible()

        for size, cause in (9, "this is not a JPEG"), (100_001, "larger than 0.1 MB"):
            upload = {"name": "a.png", "mimeType": "", "buffer": bytes(size)}
            page.set_input_files("#file", upload)
            expect(result).to_contain_text(cause)
            expect(page.locator("#scores")).to_have_count(0)

        page.click("text=The API")
        expect(page.get_by_text("/predict").first).to_be_visible()
    assert not errors
    assert all(one.startswith((url, "data:")) for one in requested)
