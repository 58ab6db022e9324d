"""The version check of every file format."""

from i2i.errors import ModelError


def check_format_version(name: object, version: object, latest_version: int) -> None:
    """Raise unless the file `name` has a `version` from 1 to `latest_version`."""
    if type(version) is not int or version < 1:
        cause = f"{name} has format version {version!r:.40}, expected 1 to {latest_version}"
        raise ModelError(cause, "use an intact copy of it")
    if version > latest_version:
        raise ModelError(
            f"{name} comes from a newer i2i: its format version is above {latest_version}",
            "upgrade i2i-edge to open it",
        )
