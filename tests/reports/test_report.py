import json
import shutil
from dataclasses import asdict
from html.parser import HTMLParser
from pathlib import Path

import pytest

from memcases import GiB, load_result
from memcases.reports.text import markdown

# Written by version 0.1.0. Never regenerate it: every later version must open it as it is.
STORED = Path(__file__).with_name("result-format-1.json")
HOSTILE = '<script>alert(1)</script><img src=x onerror="alert(2)"> $x^$ é'


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(file.read_text(encoding="utf-8"))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def results(tmp_path):
    folder = tmp_path / "results" / "one"
    folder.mkdir(parents=True)
    shutil.copy(STORED, folder / "result.json")
    return folder


def contains(whole, part):
    if isinstance(part, dict):
        return all(name in whole and contains(whole[name], value) for name, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


def test_a_result_of_format_1_opens_whole():
    result = load_result(STORED)
    assert round(result.runs[0].oom.reserved / GiB, 2) == 28.32
    assert contains({"format": 1, **asdict(result)}, json.loads(STORED.read_text()))


def test_a_result_of_a_newer_format_says_to_upgrade(refused, results):
    (results / "result.json").write_text('{"format": 2, "anything": []}')
    assert "has format 2, and this version reads 1. Upgrade memcases" in refused("report")


def test_the_site_puts_reported_beside_measured_marks_virtual_and_needs_no_network(memcases, results, tmp_path):
    shutil.copy(Path(__file__).parents[2] / "notebooks" / "starcoder-oom.ipynb", results)
    assert memcases("report").returncode == 0
    pages = {file.name: Page(file) for file in (tmp_path / "site").glob("*.html")}
    own = {name: page.text for name, page in pages.items() if not name.startswith("manual.")}
    assert set(own) == {"index.html", "starcoder-oom.html", "starcoder-oom.notebook.html"}
    assert "memory reserved at the OOM 28.32 GiB 28.32 GiB" in own["index.html"]
    assert all("virtual" in text for text in own.values())
    assert "The blocks of virtual GPU 0 when it ran out of memory" in own["starcoder-oom.html"]
    for name in ("starcoder-oom.html", "starcoder-oom.notebook.html"):
        assert [found for _, found in pages[name].tags if found.get("href", "").startswith("manual.")]
    for tag, attributes in (found for page in pages.values() for found in page.tags):
        address = attributes.get("src") or attributes.get("href", "").partition("#")[0] or "data:"
        is_outward_link = tag == "a" and address.startswith(("https://", "http://"))
        assert address.startswith("data:") or is_outward_link or (tmp_path / "site" / address).is_file()


def test_a_page_leads_with_the_verdict_that_a_run_has(memcases, results, tmp_path):
    document = json.loads(STORED.read_text())
    (results / "result.json").write_text(json.dumps({**document, "runs": [{**document["runs"][0], "about": {}}]}))
    assert memcases("report").returncode == 0
    assert "Does not fit" not in Page(tmp_path / "site" / "starcoder-oom.html").text
    run = {**document["runs"][0], "about": {}, "verdict": "does-not-fit"}
    (results / "result.json").write_text(json.dumps({**document, "runs": [run]}))
    assert memcases("report").returncode == 0
    line = "Does not fit on 4 virtual V100-32GB GPUs: CUDA ran out of memory"
    for name in ("index", "starcoder-oom"):
        assert line in Page(tmp_path / "site" / f"{name}.html").text.partition("reserved at the OOM")[0]
    assert markdown.describe_run(load_result(results).runs[0]).startswith(line)


def test_names_messages_and_notebooks_from_users_runs_stay_text(memcases, results, tmp_path):
    document = json.loads(STORED.read_text())
    document["target"] = f"../{HOSTILE}"
    document["runs"][0].update(
        variant=HOSTILE,
        error=HOSTILE,
        about={"title": HOSTILE, "source": "javascript:alert(3)"},
        summary=f"`{HOSTILE}`",
        reported={f"records.{HOSTILE}": 1},
    )
    (results / "result.json").write_text(json.dumps(document))
    other = shutil.copytree(results, results.with_name("two"))
    (other / "result.json").write_text(json.dumps({**document, "target": "index"}))
    outputs = [{"data": {kind: HOSTILE}} for kind in ("text/html", "text/markdown", "text/plain", "image/png")]
    cells = [{"cell_type": "markdown", "source": HOSTILE}, {"cell_type": "code", "source": HOSTILE, "outputs": outputs}]
    (other / "index.ipynb").write_text(json.dumps({"cells": cells}))
    assert memcases("report").returncode == 0
    pages = [Page(file) for file in (tmp_path / "site").glob("*.html") if not file.name.startswith("manual.")]
    assert len(pages) == 4
    for page in pages:
        assert "<script>alert(1)</script>" in page.text
        assert not [tag for tag, attributes in page.tags if "onerror" in attributes]
        scripts = {found.get("src") for tag, found in page.tags if tag == "script"}
        assert scripts <= {"plotly.min.js", "timelines.js", "search.js", "search-index.js"}
        assert not [found for _, found in page.tags if found.get("href", "").startswith("javascript:")]


def test_a_report_replaces_its_own_site_and_nobody_elses_files(memcases, refused, results, tmp_path):
    assert [memcases("report").returncode for _ in range(2)] == [0, 0]
    (tmp_path / "index.html").write_text("mine")
    assert "aren't its own" in refused("report", "--out", ".")
    assert (tmp_path / "index.html").read_text() == "mine"


def test_no_results_is_one_message(refused):
    assert "memcases run" in refused("report")
