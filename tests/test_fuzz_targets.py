"""The fuzzer's targets keep up with the code that they call, so that a finding of `make fuzz` is the parser's own."""

import subprocess
import sys
from pathlib import Path

# In a process of its own, since the targets set up their surroundings when they are imported.
PROGRAM = """
import random
from fuzz.registry import load

for name, target in load().items():
    choices = random.Random(name)
    for seed in target.seeds:
        target.parse(seed)
        for _ in range(30 if seed else 0):
            changed = bytearray(seed)
            changed[choices.randrange(len(seed))] ^= 1 << choices.randrange(7)
            target.run(bytes(changed))
    print(name)
"""


def test_each_target_accepts_its_seeds_and_survives_changes_to_them():
    root = Path(__file__).parents[1]
    run = subprocess.run([sys.executable, "-c", PROGRAM], cwd=root, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    assert {"http1", "http_extensions", "csv_rows"} <= set(run.stdout.split())
