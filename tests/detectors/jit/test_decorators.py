import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import detectors.jit
from detectors.incdgof.insertion import fill_measures
from detectors.incdgof.reference import fit_reference

CALLEE_SOURCE = """from application.constants import VALUE
from detectors.jit.decorators import inline_kernel
@inline_kernel
def get_value(): return VALUE
"""
KERNEL_SOURCE = """from detectors.jit.decorators import kernel
{import_statement}
@kernel
def run(): return {callee}()
print(run(), 'cached' if run.stats.cache_hits else 'compiled')
"""


@pytest.fixture
def package_directory(tmp_path):
    """A package with one kernel. Its `__pycache__` is a regular file, so not even root can cache beside the source."""
    site_directory = tmp_path / "site"
    # A copy without detectors/__init__.py imports no other kernel, and a test can edit it.
    jit_directory = Path(detectors.jit.__file__).parent
    shutil.copytree(jit_directory, site_directory / "detectors" / "jit", ignore=shutil.ignore_patterns("__pycache__"))
    (site_directory / "detectors" / "__init__.py").touch()
    directory = site_directory / "application"
    directory.mkdir()
    (directory / "__pycache__").touch()
    (directory / "constants.py").write_text("VALUE = 1")
    (directory / "callee.py").write_text(CALLEE_SOURCE)
    write_kernel(directory, "from application.callee import get_value", "get_value")
    return directory


def write_kernel(package_directory, import_statement, callee):
    (package_directory / "main.py").write_text(KERNEL_SOURCE.format(import_statement=import_statement, callee=callee))


def run_kernel(package_directory, home_directory):
    """Run the kernel in a new process. Returns its result, then "cached" or "compiled"."""
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= {"HOME": str(home_directory), "XDG_CACHE_HOME": str(home_directory)}
    command = [sys.executable, "-c", "import application.main"]
    return subprocess.check_output(command, cwd=package_directory.parent, env=environment, text=True).strip()


def test_read_only_install_uses_cache_until_callee_changes(package_directory, tmp_path):
    assert run_kernel(package_directory, tmp_path) == "1 compiled"
    assert run_kernel(package_directory, tmp_path) == "1 cached"
    (package_directory / "callee.py").write_text(CALLEE_SOURCE.replace("return VALUE", "return VALUE + 1"))
    assert run_kernel(package_directory, tmp_path) == "2 compiled"


@pytest.mark.parametrize(
    ("import_statement", "callee"),
    [
        ("from application.callee import get_value", "get_value"),
        ("from application import (\n    callee,\n)", "callee.get_value"),
        ("from .callee import get_value", "get_value"),
        ("import application.callee as callee", "callee.get_value"),
    ],
    ids=["function", "submodule", "relative", "plain"],
)
def test_transitive_import_change_invalidates_cache(package_directory, tmp_path, import_statement, callee):
    write_kernel(package_directory, import_statement, callee)
    assert run_kernel(package_directory, tmp_path) == "1 compiled"
    (package_directory / "constants.py").write_text("VALUE = 2")
    assert run_kernel(package_directory, tmp_path) == "2 compiled"


def test_detectors_upgrade_invalidates_cache_and_deletes_stale_files(package_directory, tmp_path):
    assert run_kernel(package_directory, tmp_path) == "1 compiled"
    stale_files = set(tmp_path.rglob("*.nb[ic]"))
    with (package_directory.parent / "detectors" / "jit" / "decorators.py").open("a") as file:
        file.write("# a new release\n")
    assert run_kernel(package_directory, tmp_path) == "1 compiled"
    current_files = set(tmp_path.rglob("*.nb[ic]"))
    assert len(current_files) == len(stale_files) == 2
    assert current_files.isdisjoint(stale_files)


def test_kernel_runs_without_writable_cache_directory(package_directory):
    assert run_kernel(package_directory, home_directory=package_directory / "__pycache__") == "1 compiled"


def test_kernel_releases_gil():
    points = np.random.default_rng(0).normal(size=(50_000, 8))
    reference = fit_reference(points[:2000], 20)
    saw_partial_output = False
    for _ in range(50):
        outputs = np.zeros((3, len(points)))
        neighbours = np.empty((len(points), 20), np.int32)
        thread = threading.Thread(target=fill_measures, args=(points, *outputs, neighbours, *reference))
        thread.start()
        while thread.is_alive() and not saw_partial_output:
            saw_partial_output = 0 < sum(value > 0 for value in outputs[1, ::1000].tolist()) < 50
        thread.join()
        if saw_partial_output:
            break
    assert saw_partial_output
