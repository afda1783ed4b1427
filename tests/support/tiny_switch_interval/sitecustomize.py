"""With this folder on PYTHONPATH, every interpreter changes threads as often as it can."""

import sys

sys.setswitchinterval(1e-6)
