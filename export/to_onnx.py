"""Export a model as a verified bundle of ONNX graphs. The same as `cdpm export`."""

import sys

from cdpm.__main__ import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:]]))
