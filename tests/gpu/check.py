"""check.py COMMAND: compares our model with this machine's GPU driver and runtime. It needs no Slurm, and Python 3.6."""

import subprocess
import sys

if __name__ == "__main__":
    sys.exit(subprocess.call([sys.argv[1], "selftest"]))
