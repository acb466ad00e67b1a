import lzma
import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def releases(tmp_path_factory):
    """A copy of the stored folders, with their `.xz` files unpacked. Tests must not change it."""
    root = tmp_path_factory.mktemp("releases")
    for name in ("v1-families", "v1-0.1.0"):
        shutil.copytree(Path(__file__).parent / name, root / name)
    for file in root.rglob("*.xz"):
        file.with_suffix("").write_bytes(lzma.decompress(file.read_bytes()))
    return root
