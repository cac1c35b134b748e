import os
import subprocess
import sys

import pytest

from tests.support.deployment import wait_until

KERNELS_SOURCE = """from detectors.jit.decorators import kernel
@kernel
def get_one(): return 1
@kernel
def get_two(): return 2
"""
BACKGROUND_SOURCE = """from pathlib import Path
from numba.core import event
from kernels import get_two
class Marker(event.RecordingListener):
    def on_start(self, compile_event): Path("compiling").touch()
with event.install_listener("numba:compile", Marker()):
    get_two()
"""
MAIN_SOURCE = """import os, sys
from detectors.jit.background import compile_in_background
from kernels import get_one, get_two
os.process_cpu_count = lambda: 2
with compile_in_background("background"):
    get_one()
    sys.stdin.read()
    print(get_two(), "cached" if get_two.stats.cache_hits else "compiled")
"""


@pytest.fixture
def main_process(tmp_path, pytestconfig):
    for name, source in (("kernels", KERNELS_SOURCE), ("background", BACKGROUND_SOURCE), ("main", MAIN_SOURCE)):
        (tmp_path / f"{name}.py").write_text(source)
    environment = os.environ | {"PYTHONPATH": f"{pytestconfig.rootpath}:{tmp_path}", "NUMBA_CACHE_DIR": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "main.py"], cwd=tmp_path, env=environment, text=True, **pipes) as process:
        yield process


def test_kernel_that_the_background_process_has_begun_is_not_compiled_again(main_process, tmp_path):
    wait_until((tmp_path / "compiling").exists, "the background compilation")
    assert main_process.communicate()[0] == "2 cached\n"
