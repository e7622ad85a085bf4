"""Print Table VI for a bundle's engines, or for the paper's models. The same as `cdpm bench`."""

import sys

from cdpm.__main__ import main

if __name__ == "__main__":
    sys.exit(main(["bench", *sys.argv[1:]]))
