"""A checksum inside a JSON document, such as a saved state or a manifest, which shows whether it has been changed.

Many of their numbers mean something only to the code that wrote them, so no check of each could find all damage. A
document without a checksum is taken on trust: it is older, or somebody has edited it on purpose and removed that.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any


def checksum_of(covered: object) -> int:
    """It is the same after a way through JSON, which turns tuples into lists and may reorder keys."""
    return zlib.crc32(json.dumps(covered, sort_keys=True, default=str).encode())


def expect_unchanged(document: Mapping[str, Any], covered: object) -> None:
    """Raises `ValueError` if the document has a checksum, and that is not the one of these parts of it."""
    if "checksum" in document and document["checksum"] != checksum_of(covered):
        raise ValueError('it fails its checksum. If you have changed it on purpose, remove its "checksum"')
