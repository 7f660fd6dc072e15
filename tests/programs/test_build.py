"""Where the build takes its libraries and its torch from. Nothing here compiles."""

import functools
import hashlib
import http.server
import importlib.util
import re
import shutil
import subprocess
import sys
import tarfile
import threading
import venv
from pathlib import Path

import pytest
import torch

from brigade import _version_check

ROOT = Path(__file__).parents[2]


@pytest.fixture
def url(tmp_path):
    """Where a server on loopback offers widget.tar.gz of tmp_path."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/widget.tar.gz"
        server.shutdown()


@pytest.fixture
def configure(tmp_path, url, monkeypatch):
    """Configures a project that requires `widget`, whose sources and archive are in tmp_path."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "widget").mkdir()
    (tmp_path / "widget/CMakeLists.txt").write_text('message(STATUS "widget is from source")')
    with tarfile.open(tmp_path / "widget.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "widget", "widget")
    digest = hashlib.sha256((tmp_path / "widget.tar.gz").read_bytes()).hexdigest()
    (tmp_path / "sources.txt").write_text(f"widget {digest} {url}\n")
    shutil.copy(ROOT / "cmake/Require.cmake", tmp_path)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\nproject(user NONE)\n"
        "include(Require.cmake)\nbrigade_require(widget widget)\n"
    )

    def run(*options):
        command = ["cmake", "-G", "Ninja", "-S", tmp_path, "-B", tmp_path / "build", *options]
        result = subprocess.run(command, capture_output=True, text=True)
        return result.returncode, " ".join((result.stdout + result.stderr).split())

    return run


def test_the_pinned_release_is_downloaded_once(configure, tmp_path):
    for _ in range(2):
        status, said = configure()
        assert status == 0 and "widget is from source" in said
        (tmp_path / "widget.tar.gz").unlink(missing_ok=True)


def test_a_folder_of_archives_replaces_the_download(configure, tmp_path):
    (tmp_path / "offline").mkdir()
    shutil.move(tmp_path / "widget.tar.gz", tmp_path / "offline")
    status, said = configure(f"-DBRIGADE_ARCHIVES={tmp_path}/offline")
    assert status == 0 and "widget is from source" in said


@pytest.mark.parametrize("offline", [False, True])
def test_another_archive_is_refused_until_the_pinned_one_is_back(configure, tmp_path, offline):
    options = [f"-DBRIGADE_ARCHIVES={tmp_path}"] * offline
    pinned = (tmp_path / "widget.tar.gz").read_bytes()
    with tarfile.open(tmp_path / "widget.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "widget", "other")
    status, said = configure(*options)
    assert status != 0 and "is not the pinned release" in said
    assert "widget is from source" not in said
    (tmp_path / "widget.tar.gz").write_bytes(pinned)
    assert configure(*options)[0] == 0


def test_a_failed_download_points_to_the_offline_build(configure, tmp_path):
    (tmp_path / "widget.tar.gz").unlink()
    status, said = configure()
    assert status != 0
    heading = re.search(r'See "(.*)" in docs/installing.md', said)[1]
    assert f"## {heading}\n" in (ROOT / "docs/installing.md").read_text()


def test_a_missing_archive_is_named_with_its_address(configure, tmp_path, url):
    status, said = configure(f"-DBRIGADE_ARCHIVES={tmp_path}/widget")
    assert status != 0 and f"Download {url} under that name" in said


def test_a_source_folder_comes_before_an_installed_package(configure, tmp_path):
    (tmp_path / "widget-config.cmake").write_text('message(STATUS "widget is installed")')
    installed = f"-Dwidget_DIR={tmp_path}"
    assert "widget is installed" in configure(installed)[1]
    status, said = configure(installed, f"-DFETCHCONTENT_SOURCE_DIR_WIDGET={tmp_path}/widget")
    assert status == 0 and "widget is from source" in said


def test_every_library_is_pinned():
    lists = ["cmake/Dependencies.cmake", "bench/CMakeLists.txt", "tests/CMakeLists.txt"]
    code = "".join((ROOT / name).read_text() for name in lists)
    pins = (ROOT / "cmake/sources.txt").read_text()
    pinned = re.findall(r"^(\w+) +[0-9a-f]{64} https://\S+$", pins, re.MULTILINE)
    assert sorted(pinned) == sorted(re.findall(r"brigade_require\((\w+)", code))


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.chdir(ROOT)
    spec = importlib.util.spec_from_file_location("build_backend", "cmake/build_backend.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def torch_to_download(backend):
    return [one for one in backend.get_requires_for_build_wheel() if "torch" in one]


def test_a_build_uses_the_installed_torch(backend, monkeypatch):
    monkeypatch.setenv("UV", "uv")
    assert torch_to_download(backend) == []


def test_without_torch_pip_takes_the_newest_and_uv_gets_the_cure(backend, monkeypatch, tmp_path):
    venv.create(tmp_path, symlinks=True)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bin/python"))
    monkeypatch.delenv("UV", raising=False)
    assert torch_to_download(backend) == ["torch>=2.11"]
    monkeypatch.setenv("UV", "uv")
    with pytest.raises(SystemExit, match="uv pip install --no-build-isolation"):
        torch_to_download(backend)


def test_a_package_from_uv_is_built_again_by_uv(monkeypatch):
    files = {"INSTALLER": "uv", "direct_url.json": '{"url": "file:///brigade", "dir_info": {}}'}
    monkeypatch.setattr(_version_check, "_installed", files.get)
    monkeypatch.setattr(torch, "__version__", "9.1.0+cpu")
    with pytest.raises(ImportError, match=r"uv pip .* --no-build-isolation file:///brigade"):
        _version_check.require()


def test_a_wheel_from_a_newer_system_is_refused_with_the_cure(monkeypatch):
    class Loader:
        def find_spec(self, *_):
            raise ImportError("libc.so.6: version `GLIBC_2.99' not found (required by _C.so)")

    monkeypatch.delitem(sys.modules, "brigade._C")
    monkeypatch.setattr(sys, "meta_path", [Loader()])
    monkeypatch.setattr(_version_check, "_installed", lambda _: "")
    with pytest.raises(ImportError, match=r"GLIBC_2\.99.*on the oldest system"):
        _version_check.require()
