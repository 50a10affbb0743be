"""The manifest: what a run records about itself, once, before its first round."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from beamfed.features.fitted import Features
from beamfed.features.profile import Profile
from beamfed.federated.rounds import FIRST_CLIENT_STATE
from beamfed.privacy.ledger import Ledger
from beamfed.privacy.unit import Unit
from beamfed.protos import run_pb2 as pb

FORMAT_VERSION = 2


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What planning found out. A run of a user's own process has only `data` and `clients`."""

    data: str
    clients: int  # the number of training clients
    client: str | Sequence[str] | None = None  # the columns that hold the clients' ids
    unit: Unit = field(default_factory=Unit)
    public: bool = False  # whether the model has only ever seen built-in data
    features: Features | None = None
    inferred: Sequence[tuple[str, str]] = ()  # each column, and how it is read
    ledger: Ledger | None = None
    # For a run without privacy that descends from a private run: that run's ledger, and the unit
    # that it protected.
    spent_before: tuple[Ledger, Unit] | None = None
    key_digest: str | None = None
    client_rate: float | None = None
    test_store: str | None = None  # the path of the test store, unless it is inside the run
    profile: Profile | None = None  # a private run has one only if its statistics are public
    drift: Sequence[Mapping[str, Any]] = ()  # how its data differs from that of `init_from`

    def to_json(self) -> dict[str, Any]:
        found: dict[str, Any] = {"data": self.data, "clients": self.clients}
        if self.features:
            found |= {
                "client": self.client,
                "unit": self.unit.to_json(),
                "public": self.public,
                "features": self.features.to_json(),
                "inferred": self.inferred,
                "client_rate": self.client_rate,
                "test_store": self.test_store,
                "profile": self.profile and self.profile.to_json(),
                "drift": self.drift,
            }
        if self.ledger:
            found |= {"privacy": self.ledger.to_json(), "key": self.key_digest}
        if self.spent_before:
            found["spent_before"] = [part.to_json() for part in self.spent_before]
        return found

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Facts":
        before = saved.get("spent_before")
        return cls(
            data=saved["data"],
            clients=saved["clients"],
            client=saved.get("client"),
            unit=Unit.from_json(saved.get("unit", "")),
            public=saved.get("public", False),
            features=Features.from_json(saved["features"]) if "features" in saved else None,
            inferred=[(column, how) for column, how in saved.get("inferred", ())],
            ledger=Ledger.from_json(saved["privacy"]) if "privacy" in saved else None,
            spent_before=before and (Ledger.from_json(before[0]), Unit.from_json(before[1])),
            key_digest=saved.get("key"),
            client_rate=saved.get("client_rate"),
            test_store=saved.get("test_store"),
            profile=Profile.from_json(saved["profile"]) if saved.get("profile") else None,
            drift=saved.get("drift", ()),
        )


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """Digests of the plan, and of the code that it was traced from."""

    plan: Mapping[str, str] = field(default_factory=dict)  # by computation
    kernels: Mapping[str, str] = field(default_factory=dict)  # by the name of a user's op
    user_code: str | None = None
    library: str | None = None
    built_in_kernels: str = "numpy"  # or a version of the C kernels, such as "c1"
    # Set by a run of format 1 that began on the DirectRunner, where no job outlives the driver.
    direct: bool = False


@dataclass(frozen=True)
class Manifest:
    settings: Mapping[str, Any]  # as JSON: the part of the spec that a resumed run must match
    facts: Facts
    provenance: Provenance = field(default_factory=Provenance)
    spec: Mapping[str, Any] | None = None  # as JSON; release 1 recorded none
    run_id: str = ""  # none in format 1

    @property
    def has_client_states(self) -> bool:
        """Whether clients keep states. If so, each server state ends with their digest."""
        return FIRST_CLIENT_STATE in self.provenance.plan

    def to_proto(self) -> pb.RunManifest:
        return pb.RunManifest(
            format_version=FORMAT_VERSION,
            settings=json.dumps(self.settings),
            notes=json.dumps(self.facts.to_json()),
            provenance=json.dumps(asdict(self.provenance)),
            spec=json.dumps(self.spec),
            run_id=self.run_id,
        )

    @classmethod
    def from_proto(cls, message: pb.RunManifest) -> "Manifest":
        return cls(
            json.loads(message.settings),
            Facts.from_json(json.loads(message.notes)),
            Provenance(**json.loads(message.provenance or "{}")),
            json.loads(message.spec or "null"),
            message.run_id,
        )
