"""Which index is asked, and what is read from it."""

import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from memcases.environments.package_index import Index, default_index, uv_variables
from memcases.environments.releases import list_releases
from memcases.environments.uv import Unavailable
from memcases.errors import BadInput


def test_uv_settings_come_before_pip_settings(unconfigured, monkeypatch):
    Path("pip.conf").write_text("[global]\nindex-url = https://pip-file.invalid/simple\n")
    Path("uv.toml").write_text('[[index]]\nurl = "https://uv-file.invalid/simple"\ndefault = true\n')
    assert (default_index().url, uv_variables()) == (None, {})
    for variable, value, host in [
        ("PIP_CONFIG_FILE", "pip.conf", "pip-file"),
        ("PIP_INDEX_URL", "https://pip.invalid/simple", "pip"),
        ("UV_CONFIG_FILE", "uv.toml", "uv-file"),
        ("UV_INDEX_URL", "https://old.invalid/simple", "old"),
        ("UV_DEFAULT_INDEX", "mine=https://new.invalid/simple", "new"),
    ]:
        monkeypatch.setenv(variable, value)
        assert default_index().url == f"https://{host}.invalid/simple"


@pytest.mark.parametrize("login", ["me:s3cret", "s3cret", "me@work:s3cret", "me:a/s3cret", "me:a s3cret"])
def test_no_form_of_credentials_is_shown(login):
    index = Index(f"https://{login}@mirror.invalid/simple?token=s3cret", "PIP_INDEX_URL")
    assert str(index) == "https://mirror.invalid/simple (from PIP_INDEX_URL)"
    assert "s3cret" not in repr(index)


def test_a_damaged_pip_conf_is_named_but_not_quoted(unconfigured, monkeypatch):
    Path("pip.conf").write_text("index-url = https://me:s3cret@mirror.invalid/simple\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", "pip.conf")
    with pytest.raises(BadInput, match=r"^pip's configuration, pip\.conf, can't be read\. Mend it\.$"):
        default_index()


def test_an_extra_index_in_a_folder_is_asked_first_and_gives_no_dates(index, monkeypatch):
    links = {
        "blip-10-cp39-abi3-win_amd64.whl": "",
        "blip-9-py3-none-any.whl": 'data-requires-python="&gt;=3.13.1"',
        "blip-8.tar.gz": 'data-yanked=""',
        "blip-unversioned.zip": "",
    }
    Path("own/blip").mkdir(parents=True)
    Path("own/blip/index.html").write_text(
        "".join(f'<a href="{name}" {more}>{name}</a>' for name, more in links.items())
    )
    monkeypatch.setenv("UV_INDEX", "own")
    source, recent, foreign = list_releases("blip")
    assert (str(source.version), source.yanked, source.has_wheels, source.day) == ("8", True, False, None)
    assert min(recent.pythons) == "3.13"
    assert not foreign.pythons
    assert [release.day for release in list_releases("back")] == ["2024-01-01", "2024-02-15"]


def test_credentials_that_uv_has_stored_are_used(index, monkeypatch, tmp_path):
    login, _, address = index.removeprefix("http://").partition("@")
    monkeypatch.setenv("PIP_INDEX_URL", f"http://{address}")
    monkeypatch.setenv("UV_CREDENTIALS_DIR", str(tmp_path / "credentials"))
    with pytest.raises(Unavailable, match="status 401"):
        list_releases("back")
    user, password = login.split(":")
    words = "auth", "login", f"http://{address}", "--username", user, "--password", password
    subprocess.run([find_uv_bin(), *words], check=True)
    assert len(list_releases("back")) == 2


def test_a_failure_that_passes_is_tried_again_and_one_that_stays_is_named(index, failures):
    failures["back"] = [503, 429]
    assert len(list_releases("back")) == 2
    failures["back"] = [503] * 10
    with pytest.raises(Unavailable, match="status 503"):
        list_releases("back")
    assert len(failures["back"]) == 6


def test_too_many_requests_stop_a_search_and_skip_no_version(workload, failures, refused, tmp_path):
    failures.update({f"leaky_lib-1.{minor}.0-py3-none-any.whl": [429] * 100 for minor in (4, 5)})
    fresh = {"MEMCASES_CACHE": str(tmp_path / "cache"), "UV_CACHE_DIR": str(tmp_path / "uv"), "UV_HTTP_RETRIES": "0"}
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    call = "bisect", workload("leaky_lib"), "--package=leaky-lib", "--from=1.3.0", "--to=1.6.0", "--python", python
    assert "429 Too Many Requests" in refused(*call, code=125, env=fresh)
