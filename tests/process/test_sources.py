"""cmake/Sources.cmake: every route to a library's sources ends in the same patched code."""

import hashlib
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PATCH = "--- a/code.h\n+++ b/code.h\n@@ -1 +1 @@\n-flawed\n+{}\n"
# Stands in for scripts/apt-source. The distribution's package is whatever `offered` holds.
APT_SOURCE = 'cp "$(dirname "$0")"/../offered/* .\n'


class Library:
    """A library whose one file is `flawed`, packed differently by its makers and a distribution."""

    def __init__(self, folder):
        self.folder = folder
        for name in ("cmake", "scripts", "offered", "site", "downloads", "tree"):
            (folder / name).mkdir()
        shutil.copy(ROOT / "cmake/Sources.cmake", folder / "cmake")
        (folder / "scripts/apt-source").write_text(APT_SOURCE)
        (folder / "tree/code.h").write_text("flawed\n")
        (folder / "fix.patch").write_text(PATCH.format("fixed"))
        self.hashes = {name: self.pack(name) for name in ("packaged", "upstream")}

    def pack(self, name):
        with tarfile.open(self.folder / f"{name}.tar.gz", "w:gz") as archive:
            archive.add(self.folder / "tree", name)
        return hashlib.sha256((self.folder / f"{name}.tar.gz").read_bytes()).hexdigest()

    def offer(self, name, place):
        shutil.copy(self.folder / f"{name}.tar.gz", self.folder / place / "lib.tar.gz")

    def obtain(self):
        """The text of the file that a build would compile, or CMake's complaint."""
        (self.folder / "obtain.cmake").write_text(f"""
            cmake_minimum_required(VERSION 3.22)
            set(FOREFETCH_DOWNLOADS {self.folder}/downloads CACHE PATH "")
            include(cmake/Sources.cmake)
            forefetch_obtain(tree PACKAGE lib VERSION 1 PATCH {self.folder}/fix.patch
              PACKAGE_SHA256 {self.hashes["packaged"]}
              URL file://{self.folder}/site/lib.tar.gz URL_SHA256 {self.hashes["upstream"]})
            file(READ ${{tree}}/code.h text)
            message("${{text}}")""")
        command = ["cmake", "-P", "obtain.cmake"]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)
        return " ".join(done.stderr.split())


@pytest.fixture
def library(tmp_path):
    return Library(tmp_path)


@pytest.mark.parametrize(
    ("archive", "place"), [("packaged", "offered"), ("upstream", "site"), ("upstream", "downloads")]
)
def test_every_route_is_patched(library, archive, place):
    library.offer(archive, place)
    assert library.obtain() == "fixed"


def test_a_tree_from_before_the_patch_is_not_reused(library):
    shutil.copytree(library.folder / "tree", library.folder / "downloads/lib-1")
    library.offer("upstream", "site")
    assert library.obtain() == "fixed"
    (library.folder / "fix.patch").write_text(PATCH.format("better"))
    assert library.obtain() == "better"


def test_a_patch_that_does_not_apply_stops_every_build(library):
    library.offer("upstream", "site")
    (library.folder / "fix.patch").write_text(PATCH.format("fixed").replace("flawed", "other"))
    assert all("CMake Error" in library.obtain() for _ in range(2))


def test_an_archive_with_another_hash_is_refused(library):
    library.pack("forged")
    for place in ("offered", "site", "downloads"):
        library.offer("forged", place)
    assert "Cannot obtain lib 1 with the expected hash" in library.obtain()
