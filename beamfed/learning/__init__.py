"""Models, optimizers, aggregators and the algorithms built from them. Nothing here uses Beam."""

import lazy_loader

# `bf.models`, `bf.aggregators` and `bf.schedules` are imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["aggregators", "models", "schedules"])
