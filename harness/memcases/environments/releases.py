"""List a package's versions from the user's package index, with the Pythons that each can be installed on."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import pypi_simple
import requests
from packaging import tags
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import parse_wheel_filename
from packaging.version import InvalidVersion, Version
from requests.adapters import HTTPAdapter, Retry

from memcases.environments.package_index import Index, indexes
from memcases.environments.pythons import PYTHONS as PYTHONS
from memcases.environments.uv import Unavailable, stored_authorization
from memcases.errors import BadInput

_TIMEOUT_SECONDS = (10, 60)
# uv too tries three more times after a failure that may pass.
_RETRY = Retry(
    total=3,
    other=0,
    backoff_factor=0.25,
    status_forcelist=(408, 429, *range(500, 600)),
    raise_on_status=False,
    respect_retry_after_header=False,
)


@dataclass(frozen=True)
class PackageRelease:
    """One version of a package on the index.

    `day` is that of its first upload, if the index tells. `size` is that of its largest wheel for this machine.
    """

    version: Version
    day: str | None
    yanked: bool
    has_wheels: bool
    pythons: frozenset[str]
    size: int = 0

    @property
    def label(self) -> str:
        return str(self.version)


def list_releases(package: str) -> list[PackageRelease]:
    """Return the package's versions, the oldest first, or an empty list if no index has the package."""
    files: dict[Version, list[pypi_simple.DistributionPackage]] = {}
    for file in next(filter(None, (_files(index, package) for index in indexes())), []):
        try:
            files.setdefault(Version(file.version or ""), []).append(file)
        except InvalidVersion:
            continue
    return [_release(version, files[version]) for version in sorted(files)]


def parse_version(text: str, flag: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion:
        raise BadInput(f"{flag} takes a version such as 4.21.2, not {text!r}.") from None


def find_release(package: str, releases: Sequence[PackageRelease], version: Version) -> PackageRelease:
    """Return the version that pip would take for `==version`: 4.21 is 4.21.0, and 2.1.0 may be 2.1.0+cpu."""
    exact = [release for release in releases if release.version == version]
    local = [release for release in releases if Version(release.version.public) == version]
    if exact or local:
        return (exact or local)[-1]
    usual = [release for release in releases if not why_left_out(release)] or releases
    below = [str(release.version) for release in usual if release.version < version]
    above = [str(release.version) for release in usual if release.version > version]
    raise BadInput(f"{package} has no version {version}. The nearest are: {', '.join(below[-3:] + above[:3])}.")


def why_left_out(release: PackageRelease, *, pre: bool = False, yanked: bool = False) -> str | None:
    if release.yanked and not yanked:
        return "yanked"
    return "pre-release" if release.version.is_prerelease and not pre else None


def wheel_pythons(filename: str) -> set[str]:
    """Return the Pythons on this machine's platform that can install a wheel of this name."""
    try:
        offered = parse_wheel_filename(filename)[3]
    except ValueError:
        return set()
    return {python for python in PYTHONS if not offered.isdisjoint(_accepted_tags(python))}


def _files(index: Index, package: str) -> list[pypi_simple.DistributionPackage]:
    url = index.url or pypi_simple.PYPI_SIMPLE_ENDPOINT
    fix = "Connect, or set UV_DEFAULT_INDEX to an index that answers."
    # The library's own messages quote the address, with its credentials, so none of them is passed on.
    try:
        if url.startswith("file:"):
            return _local_files(Path(url2pathname(urlsplit(url).path)), package)
        with pypi_simple.PyPISimple(url, index.login(), accept=pypi_simple.ACCEPT_JSON_PREFERRED) as client:
            # uv trusts this file, which requests doesn't know of.
            client.s.verify = os.environ.get("SSL_CERT_FILE") or True
            for scheme in ("http://", "https://"):
                client.s.mount(scheme, HTTPAdapter(max_retries=_RETRY))
            # Any other credentials replace this header, as in uv.
            if index.url and "@" not in url and (stored := stored_authorization(client.get_project_url(package))):
                client.s.headers["Authorization"] = stored
            return client.get_project_page(package, timeout=_TIMEOUT_SECONDS).packages
    except pypi_simple.NoSuchProjectError:
        return []
    except requests.HTTPError as error:
        status = error.response.status_code if error.response is not None else 0
        if status in index.absent_statuses():
            return []
        if status in (401, 403):
            fix = "Check the package's name, and your credentials for that index."
        problem = f"answers with HTTP status {status} for {package}"
    except requests.exceptions.SSLError:
        problem, fix = "has a certificate that isn't trusted", "Set SSL_CERT_FILE to your bundle of certificates."
    except (ValueError, pypi_simple.UnsupportedRepoVersionError):
        problem = "doesn't answer as a package index does"
    except OSError:
        problem = "can't be reached"
    raise Unavailable(f"the package index, {index}, {problem}. {fix}")


def _local_files(root: Path, package: str) -> list[pypi_simple.DistributionPackage]:
    page = root / package / "index.html"
    if root.is_dir() and not page.exists():
        return []
    return pypi_simple.ProjectPage.from_html(package, page.read_bytes()).packages


def _release(version: Version, files: Sequence[pypi_simple.DistributionPackage]) -> PackageRelease:
    days = [file.upload_time.date().isoformat() for file in files if file.upload_time]
    offered = [file for file in files if not file.is_yanked]
    wheels = {file.filename: file for file in offered or files if file.package_type == "wheel"}
    usable = {name: _allowed(wheel_pythons(name), wheel.requires_python) for name, wheel in wheels.items()}
    pythons = set().union(*usable.values()) if wheels else _allowed(PYTHONS, files[0].requires_python)
    size = max((wheels[name].size or 0 for name in wheels if usable[name]), default=0)
    return PackageRelease(version, min(days, default=None), not offered, bool(wheels), frozenset(pythons), size)


def _allowed(pythons: Iterable[str], requires_python: str | None) -> set[str]:
    try:
        allowed = SpecifierSet(requires_python or "")
    except InvalidSpecifier:
        return set(pythons)
    return {python for python in pythons if f"{python}.0" in allowed or f"{python}.99" in allowed}


@functools.cache
def _accepted_tags(python: str) -> frozenset[tags.Tag]:
    version, name = tuple(map(int, python.split("."))), f"cp{python.replace('.', '')}"
    return frozenset([*tags.cpython_tags(version, abis=[name]), *tags.compatible_tags(version, name)])
