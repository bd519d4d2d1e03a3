"""`python -m streamjoin.kernels` compiles every kernel that is not compiled yet.

With `--install` it also copies them into the package, which is how a wheel gets them.
"""

import shutil
import sys

from streamjoin.kernels.ahead import compile_all
from streamjoin.kernels.cache import INSTALLED, WRITABLE

if __name__ == "__main__":
    install = sys.argv[1:] == ["--install"]
    if install:
        shutil.rmtree(INSTALLED, ignore_errors=True)
        INSTALLED.mkdir()
    for name in compile_all():
        if install:
            shutil.copyfile(WRITABLE / name, INSTALLED / name)
