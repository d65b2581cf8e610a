"""Tests the server's page in Chromium, with the default model: run.py HOTSEAT [PART_OF_A_TEST'S_NAME]."""

import sys
import unittest
from pathlib import Path

from rig import Rig


def main() -> None:
    loader = unittest.TestLoader()
    loader.testNamePatterns = [f"*{part}*" for part in sys.argv[2:]] or None
    tests = loader.discover(str(Path(__file__).parent))
    with Rig.running(sys.argv[1]):
        result = unittest.TextTestRunner(verbosity=2).run(tests)
    sys.exit(0 if result.wasSuccessful() and result.testsRun > 0 else 1)


if __name__ == "__main__":
    main()
