"""Crashes, hangs, floods and stops a real server under callers that verify their own answers."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # For `support`, which starts the server.
