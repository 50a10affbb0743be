"""The `beamfed` command: parsing and printing around the public API."""
