"""The hashes by which model sites and web UIs know a file."""

import hashlib
from pathlib import Path

from budwood.progress import ProgressCallback, tracked

_CHUNK = 1 << 20
_AUTO_V1_OFFSET, _AUTO_V1_LENGTH = 0x100000, 0x10000


def file_hashes(
    path: Path, *, safetensors: bool, progress: ProgressCallback | None = None
) -> dict[str, str | None]:
    """SHA-256 and AutoV1 to AutoV3, in one pass. Those of the data alone are only for safetensors."""
    whole, data = hashlib.sha256(), hashlib.sha256()
    size = path.stat().st_size
    with path.open("rb") as file:
        data_start = 8 + int.from_bytes(file.read(8), "little") if safetensors else size
        file.seek(_AUTO_V1_OFFSET)
        window = hashlib.sha256(file.read(_AUTO_V1_LENGTH))
        file.seek(0)
        for start in tracked(range(0, size, _CHUNK), "Hashing", progress):
            chunk = memoryview(file.read(_CHUNK))
            whole.update(chunk)
            data.update(chunk[max(data_start - start, 0) :])
    return {
        "sha256": whole.hexdigest(),
        "data_sha256": data.hexdigest() if safetensors else None,
        "autov1": window.hexdigest()[:8] if size >= 2 * _AUTO_V1_OFFSET else None,
        "autov2": whole.hexdigest()[:10],
        "autov3": data.hexdigest()[:12] if safetensors else None,
    }
