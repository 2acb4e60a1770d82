"""scripts/tidy with the project's settings: what it refuses, and when it trusts an old verdict."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

pytestmark = pytest.mark.skipif(not shutil.which("clang-tidy-22"), reason="run make lint first")

COUNTER = """#include "absl/synchronization/mutex.h"
class Counter {
 public:
  void Add() {
    %s
    ++count_;
  }
 private:
  absl::Mutex mutex_;
  int count_ ABSL_GUARDED_BY(mutex_) = 0;
};
"""


class Checkout:
    """One source, shim/a.cpp, which includes shim/a.h and is compiled as the real shim is."""

    def __init__(self, root, build):
        entries = json.loads((build / "compile_commands.json").read_text())
        self.model = next(entry for entry in entries if "/shim/runtime/" in entry["file"])
        self.root = root
        (root / "shim").mkdir(parents=True)
        shutil.copy(ROOT / ".clang-tidy", root)
        self.write("shim/a.cpp", '#include "a.h"\n')
        self.write("shim/a.h", "inline int* Nothing() { return nullptr; }\n")

    def write(self, name, text):
        (self.root / name).write_text(text)

    def tidy(self, flags=""):
        source = str(self.root / "shim/a.cpp")
        command = self.model["command"].replace(self.model["file"], source) + flags
        entry = {"directory": str(self.root), "file": source, "command": command}
        self.write("compile_commands.json", json.dumps([entry]))
        done = subprocess.run(
            [sys.executable, ROOT / "scripts/tidy", ".", "shim/a.cpp"],
            cwd=self.root,
            env={**os.environ, "XDG_CACHE_HOME": str(self.root.parent / "cache")},
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.stderr == ""
        self.output = done.stdout
        verdict = re.search(r"^clang-tidy: 1 (\w+)$", done.stdout, re.MULTILINE)[1]
        assert done.returncode == (verdict == "faulty")
        return verdict


@pytest.fixture
def checkout(sim):
    return Checkout(sim.folder / "one", sim.build)


def test_a_guarded_member_needs_its_lock(checkout):
    checkout.write("shim/a.h", COUNTER % "const absl::MutexLock lock(&mutex_);")
    assert checkout.tidy() == "clean"
    checkout.write("shim/a.h", COUNTER % "")
    assert checkout.tidy() == "faulty"
    assert "writing variable 'count_' requires holding mutex 'mutex_'" in checkout.output


def test_only_a_clean_verdict_is_kept_and_checkouts_share_it(checkout, sim):
    assert [checkout.tidy(), checkout.tidy()] == ["clean", "unchanged"]
    assert Checkout(sim.folder / "two", sim.build).tidy() == "unchanged"
    checkout.write("shim/a.h", "inline int* Nothing() { return 0; }\n")
    assert [checkout.tidy(), checkout.tidy()] == ["faulty", "faulty"]
    assert "modernize-use-nullptr" in checkout.output


def test_comments_flags_and_settings_are_part_of_a_verdict(checkout):
    checkout.write("shim/a.h", "inline int* Nothing() { return 0; }  // NOLINT\n")
    assert [checkout.tidy(), checkout.tidy(" -DOTHER")] == ["clean", "clean"]
    checkout.write("shim/.clang-tidy", "InheritParentConfig: true\n")
    assert checkout.tidy() == "clean"
    checkout.write("shim/a.h", "inline int* Nothing() { return 0; }  // None.\n")
    assert checkout.tidy() == "faulty"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [('#include "absent.h"\n', "'absent.h' file not found"), ("std::vector<int> v;\n", "'std'")],
)
def test_precompiled_headers_hide_no_missing_include(checkout, text, complaint):
    checkout.write("shim/a.h", text)
    assert checkout.tidy() == "faulty"
    assert complaint in checkout.output
