"""Beam's options, the choice of runner, staging, and bringing errors back from workers."""

from beamfed.runners.failures import reporting
from beamfed.runners.runner import Job, Runner
from beamfed.runners.watch import Watch

__all__ = ["Job", "Runner", "Watch", "reporting"]
