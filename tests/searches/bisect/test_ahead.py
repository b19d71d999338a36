"""Building ahead never outlasts the search."""

import socket
from types import SimpleNamespace

import psutil

from memcases.environments.locks import resolve
from memcases.environments.stack import Stack
from memcases.searches.bisect.sampler import building_ahead


def test_leaving_a_search_ends_a_download_that_is_stuck(index, monkeypatch):
    others = psutil.Process().children()
    with socket.create_server(("127.0.0.1", 0)) as stuck:
        stuck.settimeout(120)
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://127.0.0.1:{stuck.getsockname()[1]}/simple")
        monkeypatch.setenv("UV_HTTP_TIMEOUT", "3600")
        pinner = SimpleNamespace(stack_for=lambda release: resolve(Stack("3.10", [release])))
        with building_ahead(pinner, whole=False) as expect:
            expect(["blip", "back"])
            request, _ = stuck.accept()
            (installer,) = set(psutil.Process().children()) - set(others)
        request.close()
    assert not installer.is_running()
