"""Beam's options, the choice of runner, and bringing errors back from workers."""

from beamfed.runners.failures import reporting
from beamfed.runners.runner import Job, Runner

__all__ = ["Job", "Runner", "reporting"]
