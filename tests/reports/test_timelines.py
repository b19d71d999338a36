"""The site's timelines, used with a mouse in Chromium."""

import functools
import json
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from memcases import load_result
from memcases.reports.site import timelines

STORED = Path(__file__).with_name("result-format-1.json")
FILE = "<a href=x><img src=x onerror=alert(1)>&amp;%{y}.py"
PHASE = "</script><b>$x^$</b><a href='javascript:alert(2)'>é</a>"
SPIKE = 'torch.empty(75, 1 << 20, device="cuda")  # </div><script>alert(3)</script>'
PROGRAM = f"""\
import torch
from memcases import phase

layer = torch.nn.Linear(4096, 4096, bias=False).cuda()
with phase("work"):
    for step in range(1000):
        small = torch.empty(1 + step % 7, 1 << 18, device="cuda")
        if step == 501:
            {SPIKE}
torch.empty(8 << 30, dtype=torch.uint8, device="cuda")
"""
RANGE = "return arguments[0]._fullLayout.xaxis.range"


def test_a_run_is_explored_from_a_file_and_hostile_names_stay_text(memcases, reported_python, browser, tmp_path):
    (tmp_path / FILE).write_text(PROGRAM)
    finished = memcases("run", FILE, "--gpu", "4GB@7.5", "--python", reported_python, "--out", "results/one")
    assert finished.returncode == 1, finished.stderr
    # phase() refuses such a name, but a result may come from anywhere.
    result = tmp_path / "results" / "one" / "result.json"
    result.write_text(result.read_text().replace('"work"', json.dumps(PHASE)))
    assert memcases("report").returncode == 0
    (page,) = (tmp_path / "site").glob("a-href*.html")
    card, host = browser.open(page.as_uri())

    peak = browser.hover(card, 503, 369 / 1024)
    assert peak.startswith("369.0 MiB allocated, ") and "(virtual) 300.0 MiB of " in peak
    assert f"at {FILE}:9: {SPIKE}" in peak and "allocation 504, the highest of 2" in peak
    assert f"last phase to begin: {PHASE}" in peak
    assert f"Out of memory: 8.00 GiB refused for a new tensor or copy at {FILE}:10" in browser.hover(card, 1001, 7)
    assert card.find_element("css selector", ".annotation-text").text == PHASE

    whole = browser.driver.execute_script(RANGE, card)
    browser.pointer_at(card, 600, 2, browser.pointer_at(card, 400, 2).click_and_hold()).release().perform()
    browser.until("return arguments[0]._fullLayout.xaxis.range[0] > 0", card)
    assert [round(end, -1) for end in browser.driver.execute_script(RANGE, card)] == [400, 600]
    assert browser.hover(card, 503, 369 / 1024) == peak
    browser.button(card, "Whole run").click()
    browser.until(f"{RANGE}[1] == arguments[1]", card, whole[1])

    browser.driver.find_element("xpath", "//summary[.='Host memory']").click()
    middle = "return ['xaxis', 'yaxis'].map(axis => arguments[0].layout[axis].range.reduce((a, b) => a + b) / 2)"
    assert " RSS, " in browser.hover(host, *browser.driver.execute_script(middle, browser.drawn(host)))
    assert not browser.driver.find_elements("css selector", "main script, [onerror], svg a, .timeline img")
    # plotly's own toolbar has a button that uploads the chart.
    assert not card.find_elements("css selector", ".modebar-btn")
    assert browser.complaints() == []


def test_a_result_of_the_first_release_is_explored_from_a_server(memcases, browser, tmp_path):
    shutil.copy(STORED, tmp_path / "result.json")
    assert memcases("report", ".").returncode == 0
    run = load_result(STORED).runs[0]
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            plots = browser.open(f"http://127.0.0.1:{server.server_port}/starcoder-oom.html")
            step, allocated, _ = max(run.timeline["gpu0"][:-1], key=lambda point: point[1])
            said = browser.hover(plots[0], step, allocated / 2**30)
            loaded = browser.until("return performance.getEntriesByType('resource').map(each => each.name)")
        finally:
            server.shutdown()
    assert said.startswith(f"{allocated / 2**30:.2f} GiB allocated") and "tensor wasn't recorded" in said
    assert {address.split("/")[2] for address in loaded} == {f"127.0.0.1:{server.server_port}"}
    assert browser.complaints() == []


def test_two_runs_share_their_axes(browser, tmp_path):
    run = load_result(STORED).runs[0]
    run.assumptions["shared-card"] = "2 processes used GPU 0."
    for name, content in timelines.script_files().items():
        (tmp_path / name).write_bytes(content)
    page = tmp_path / "two.html"
    page.write_text(f"<!doctype html>{timelines.SCRIPTS}{timelines.explorable([run, run], ['<i>A</i>', 'B'])}")
    plot = browser.drawn(browser.open(page.as_uri())[0])
    keys = {key.text for key in plot.find_elements("xpath", "..//button")}
    assert {"<i>A</i>: allocated", "B: allocated", "B: reserved"} <= keys
    assert "<i>A</i>: 2 processes used GPU 0." in browser.driver.find_element("tag name", "body").text
    assert not browser.driver.execute_script(
        "return Plotly.validate(...Object.values(JSON.parse(arguments[0].dataset.figure)))", plot
    )
