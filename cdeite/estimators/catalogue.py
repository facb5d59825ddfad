"""The estimators that a settings file or a saved model may name."""

from typing import Any

import cdeite
from cdeite import baselines


def catalogue() -> dict[str, Any]:
    public = {name: getattr(home, name) for home in (cdeite, baselines) for name in home.__all__ if name[0].isupper()}
    return {name: kind for name, kind in public.items() if hasattr(kind, "fit")}
