"""`python -m rltrain.main_ppo [CONFIG.yaml] [key=value ...]`, the same as `rltrain train`."""

import sys

from rltrain.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
