import subprocess
import sys


def test_importing_options_loads_neither_polars_nor_numpy():
    code = "import sys, worker.inputs.files.options; assert not {'polars', 'numpy'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
