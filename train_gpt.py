"""Train a GPT and score it in bits per byte, under python or torchrun. `--help` lists the settings.

The code is in bese/gpt/. Each run keeps it as one self-contained file, which is what a submission ships.
"""

import sys

from bese.errors import InputError
from bese.extras import require

if __name__ == "__main__":
    try:
        require("torch", extra="gpt")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)

    from bese.gpt.launch import main

    sys.exit(main())
