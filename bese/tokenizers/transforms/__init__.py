"""This package holds the transforms that `--transform` can name. Read case.py first.

Each module here defines one `TRANSFORM`, and is found without being listed.
"""

import importlib
import pkgutil

from bese.tokenizers.stages import Transform

_MODULES = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
# A name stands for a list of transforms, so that "none" needs no special case.
TRANSFORMS: dict[str, tuple[Transform, ...]] = {
    "none": (),
    **{module.TRANSFORM.name: (module.TRANSFORM,) for module in _MODULES},
}
