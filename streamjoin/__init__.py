"""Join, window and aggregate sensor streams. `streamjoin.api.public` lists what users need."""

from importlib import import_module, util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from streamjoin.api.public import *  # noqa: F403
else:

    def __getattr__(name):
        # Polars and Numba load when a name is first used, so that `--help` answers at once.
        if name == "__all__" or not (name.startswith("_") or util.find_spec(f"{__name__}.{name}")):
            api = import_module("streamjoin.api.public")
            if name in ("__all__", *api.__all__):
                return getattr(api, name)
        raise AttributeError(f"module 'streamjoin' has no attribute {name!r}")

    def __dir__():
        return __getattr__("__all__")
