"""Sends beamfed and the user's code to workers that have neither."""

import base64
import contextlib
import hashlib
import importlib.metadata
import os
import site
import sys
import sysconfig
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
_WHEEL = b"Wheel-Version: 1.0\nGenerator: beamfed\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def build_wheel(folder: str, pinned: Collection[str] = (), extras: Collection[str] = ()) -> str:
    """Packs the running beamfed into a wheel in `folder`, and returns the wheel's path.

    It works however beamfed was installed, and needs no build tools or network. The wheel requires
    the driver's own versions of the `pinned` distributions, and the dependencies of the `extras`.
    """
    version = importlib.metadata.version("beamfed")
    needs = []
    for line in importlib.metadata.requires("beamfed") or ():
        need, _, extra = line.partition("; extra == ")
        if "extra ==" not in line or extra.strip("\"'") in extras:
            needs.append(need)
    needs += [f"{name}=={importlib.metadata.version(name)}" for name in pinned]
    metadata = f"Metadata-Version: 2.1\nName: beamfed\nVersion: {version}\n"
    metadata += "".join(f"Requires-Dist: {need}\n" for need in needs)
    info = f"beamfed-{version}.dist-info"
    contents = {
        path.relative_to(_PACKAGE.parent).as_posix(): path.read_bytes()
        for path in sorted(_PACKAGE.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    contents |= {f"{info}/METADATA": metadata.encode(), f"{info}/WHEEL": _WHEEL}
    record = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in contents.items()]
    contents[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    wheel = os.path.join(folder, f"beamfed-{version}-py3-none-any.whl")
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, data in contents.items():
            entry = zipfile.ZipInfo(name)  # with no date, so that equal code gives equal bytes
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return wheel


@contextlib.contextmanager
def code_by_value(modules: Collection[str] = ()) -> Iterator[None]:
    """Makes pickles include the code of these modules, and of any module that is not installed."""
    from apache_beam.internal.cloudpickle import cloudpickle

    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    # The folder that holds Beam counts too, since a .pth file or PYTHONPATH may have added it.
    libraries.append(os.path.dirname(sys.modules["apache_beam"].__path__[0]))
    installed = tuple(os.path.join(folder, "") for folder in [*libraries, str(_PACKAGE)])
    registered = cloudpickle.list_registry_pickle_by_value()
    chosen = []
    for name, module in list(sys.modules.items()):
        # We read the module's dictionary, since asking a lazy module for an attribute would load
        # it.
        about = object.__getattribute__(module, "__dict__") if type(module) is type(sys) else {}
        source = str(about.get("__file__"))
        own = name in modules or not source.startswith(installed)
        if own and source.endswith(".py") and about["__name__"] == name and name not in registered:
            chosen.append(module)
    for module in chosen:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in chosen:
            # A job on another thread may have unregistered it already.
            with contextlib.suppress(ValueError):
                cloudpickle.unregister_pickle_by_value(module)


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
