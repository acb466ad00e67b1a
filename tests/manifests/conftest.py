import io
import json
import os
import tarfile

import pytest

from reeltrain.data.manifests.detect import read_dataset


class Tree:
    """A dataset folder that a test fills. Media files may be empty, since listing never opens them."""

    def __init__(self, root):
        self.root = root

    def write(self, name, content=""):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(content, (str, bytes)):
            content = json.dumps(content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def touch(self, *names):
        for name in names:
            self.write(name)

    def tar(self, name, members):
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for member, data in members.items():
                info = tarfile.TarInfo(member)
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
        return self.write(name, buffer.getvalue())

    def read(self, name="", content=None, **options):
        return read_dataset(self.root / name if content is None else self.write(name, content), **options)

    def name(self, path):
        assert os.path.isabs(str(path))
        return str(path).removeprefix(f"{self.root}{os.sep}").replace(os.sep, "/")

    def captions(self, listing):
        return [(self.name(record.source), *record.captions) for record in listing.records]

    def labels(self, listing):
        return [(self.name(record.source), record.label) for record in listing.records]

    def skips(self, listing):
        return {self.name(skip.path): skip.reason for skip in listing.skipped}


@pytest.fixture
def tree(tmp_path):
    root = tmp_path / "data"
    root.mkdir()
    return Tree(root)
