import os
import subprocess
import sys

import pytest

KERNEL_SCRIPT = """
from detectors.jit.decorators import inline_kernel, kernel
from worker.cli.compilation_progress import enable_compilation_progress

@inline_kernel
def get_one(): return 1

@kernel
def _add_one(value): return value + get_one()

enable_compilation_progress()
_add_one(1)
"""


@pytest.fixture
def run_script(tmp_path, pytestconfig):
    script_path = tmp_path / "script.py"
    script_path.write_text(KERNEL_SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath), "NUMBA_CACHE_DIR": str(tmp_path)}
    return lambda stderr: subprocess.run([sys.executable, script_path], env=environment, stderr=stderr, check=True)


def test_terminal_shows_each_compiled_kernel_once(run_script):
    controller_descriptor, terminal_descriptor = os.openpty()
    with open(controller_descriptor) as controller, open(terminal_descriptor, "w") as terminal:  # noqa: PTH123
        run_script(terminal)
        run_script(terminal)  # loads the kernel from the cache
        print("end", file=terminal, flush=True)
        heading, *lines = iter(controller.readline, "end\n")
    assert heading.startswith("Compiling numerical kernels")
    assert lines == ["  compiling add_one\n"]


def test_pipe_gets_no_progress(run_script):
    assert run_script(subprocess.PIPE).stderr == b""
