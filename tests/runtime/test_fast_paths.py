"""The benchmark of the fast paths patches private parts, so a change to those can break it."""

import subprocess
import sys

from tests.journals.logs import ROOT


def test_the_benchmark_measures_every_fast_path():
    command = [sys.executable, "benchmarks/fast_paths.py", "--pairs", "2"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("% to ") == 10
