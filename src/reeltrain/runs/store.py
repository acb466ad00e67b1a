"""The place of a mirror: a folder in an object store, on the Hugging Face Hub or on disk."""

import os
import shutil
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from reeltrain.core.errors import ReeltrainError, is_url
from reeltrain.core.files import atomic_file, is_partial
from reeltrain.core.storage import locate, public, retried
from reeltrain.core.threads import side_by_side

_T = TypeVar("_T")


def open_store(place: str | Path) -> "Store":
    if not is_url(str(place)):
        return LocalStore(os.path.abspath(place))
    url = public(str(place)).rstrip("/")
    return HubStore(url) if url.startswith("hf://") else Store(url)


class Store:
    """Files by their names below a URL. Each appears whole or not at all, and a failed request is retried."""

    def __init__(self, url: str) -> None:
        self.url = url

    def ask(self, request: Callable[[Any, str], _T]) -> _T:
        return retried(lambda: request(*locate(self.url)), self.url)

    def require_writable(self) -> None:
        """Refuses a place that must not be written, as far as that shows without writing."""

    def create(self) -> None:
        """Makes the place ready for its first file."""

    def sizes(self) -> dict[str, int | None]:
        """Lists all files. A web server's listing has no sizes."""

        def find(system: Any, root: str) -> dict[str, int | None]:
            system.invalidate_cache()
            found = system.find(root, detail=True).items()
            return {name[len(root) + 1 :]: facts["size"] for name, facts in found if name.startswith(f"{root}/")}

        try:
            return {name: size for name, size in self.ask(find).items() if name and not name.endswith("/")}
        except FileNotFoundError:
            return {}

    def top_names(self) -> list[str]:
        """Lists only the top, which is quick even in a bucket full of other things."""
        try:
            found = self.ask(lambda system, root: [name[len(root) :] for name in system.ls(root, detail=False)])
        except FileNotFoundError:
            return []
        return [name.strip("/") or self.url for name in found if name != "/"]

    def read(self, name: str) -> bytes | None:
        try:
            return self.ask(lambda system, root: system.cat_file(f"{root}/{name}"))
        except FileNotFoundError as error:
            if "bucket does not exist" in str(error):
                raise ReeltrainError(f"The bucket of {self.url} does not exist. Create it, or correct it.") from None
            return None

    def get(self, name: str, file: Path) -> None:
        with atomic_file(file, durable=False) as partial:
            try:
                self.ask(lambda system, root: system.get_file(f"{root}/{name}", str(partial)))
            except FileNotFoundError:
                raise FileNotFoundError(2, "No such file", f"{self.url}/{name}") from None

    def put(self, files: Mapping[str, Path], done: Callable[[str], object] = bool) -> None:
        """Uploads the files, and tells `done` of each. That may raise, to end the work."""

        def put_one(name: str) -> None:
            self.ask(lambda system, root: self._put_file(system, files[name], f"{root}/{name}"))
            done(name)

        side_by_side(put_one, files)

    def delete(self, names: Collection[str]) -> None:
        def delete_one(name: str) -> None:
            with suppress(FileNotFoundError):  # an earlier try may have arrived
                self.ask(lambda system, root: system.rm_file(f"{root}/{name}"))

        side_by_side(delete_one, names)

    def _put_file(self, system: Any, file: Path, path: str) -> None:
        # Each part holds 50 MiB of RAM, and s3fs would send ten of each file at once.
        system.put_file(str(file), path, **({"max_concurrency": 3} if "s3" in system.protocol else {}))


class LocalStore(Store):
    def ask(self, request: Callable[[Any, str], _T]) -> _T:
        import fsspec

        return retried(lambda: request(*fsspec.url_to_fs(f"file://{self.url}")), self.url, attempts=2)

    def require_writable(self) -> None:
        if os.path.isfile(self.url):
            raise ReeltrainError(f"checkpoint.mirror: {self.url} is a file. Name a folder.")

    def create(self) -> None:
        for file in Path(self.url).rglob(".*"):  # a killed writer leaves them
            if is_partial(file.name):
                file.unlink(missing_ok=True)

    def delete(self, names: Collection[str]) -> None:
        super().delete(names)
        for folder in sorted({Path(self.url, name).parent for name in names}, reverse=True):
            with suppress(OSError):  # unless it is empty
                folder.rmdir()

    def _put_file(self, system: Any, file: Path, path: str) -> None:
        with atomic_file(Path(path)) as partial:
            shutil.copyfile(file, partial)


class HubStore(Store):
    """A repository takes files in one commit, since commits are rationed and cannot be made side by side."""

    def _client(self, system: Any) -> tuple[Any, Any]:
        """Returns the Hub's client, and the parts of the URL."""
        from huggingface_hub import HfApi

        return HfApi(system.endpoint, system.token), _HubPlace(self.url)

    def require_writable(self) -> None:
        from huggingface_hub import get_token
        from huggingface_hub.errors import HfHubHTTPError

        def is_public(system: Any, _: str) -> bool:
            api, place = self._client(system)
            if not (system.token or get_token()):
                raise ReeltrainError(
                    f"checkpoint.mirror: {self.url} needs a login. Run `hf auth login`, or set HF_TOKEN."
                )
            try:
                info = api.repo_info(**place.keywords)
            except HfHubHTTPError as error:
                if error.response.status_code == 404:
                    return False
                raise
            return not info.private

        if self.ask(is_public):
            raise ReeltrainError(
                f"checkpoint.mirror: {self.url} is public, and a mirror holds the captions and samples. Make it "
                "private, or name a new repository."
            )

    def create(self) -> None:
        def create(system: Any, _: str) -> None:
            api, place = self._client(system)
            api.create_repo(**place.keywords, private=True, exist_ok=True)

        self.ask(create)

    def ask(self, request: Callable[[Any, str], _T]) -> _T:
        def afresh(system: Any, root: str) -> _T:
            system.invalidate_cache()  # it remembers listings, and that the repository was missing
            return request(system, root)

        return super().ask(afresh)

    def put(self, files: Mapping[str, Path], done: Callable[[str], object] = bool) -> None:
        self._commit(files, ())
        for name in files:
            done(name)

    def delete(self, names: Collection[str]) -> None:
        self._commit({}, names)

    def _commit(self, files: Mapping[str, Path], deleted: Collection[str]) -> None:
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        def commit(system: Any, root: str) -> None:
            api, place = self._client(system)
            there = system.find(root) if deleted else ()  # an earlier try may have arrived
            gone = [place.inside + name for name in deleted if f"{root}/{name}" in there]
            if files or gone:
                operations: list[Any] = [CommitOperationAdd(place.inside + name, file) for name, file in files.items()]
                operations += map(CommitOperationDelete, gone)
                api.create_commit(**place.keywords, operations=operations, commit_message="Mirror the run")

        if files or deleted:
            self.ask(commit)


class _HubPlace:
    """`hf://[datasets/]OWNER/NAME[/FOLDER]`."""

    def __init__(self, url: str) -> None:
        parts = url.removeprefix("hf://").split("/")
        kind = parts.pop(0) if parts[0] in ("models", "datasets", "spaces", "buckets") else None
        if len(parts) < 2 or "@" in parts[1] or kind not in (None, "datasets"):
            raise ReeltrainError(f"checkpoint.mirror cannot be {url}. Write hf://OWNER/NAME, with no revision.")
        self.inside = "".join(f"{part}/" for part in parts[2:])
        self.keywords = {"repo_id": "/".join(parts[:2]), "repo_type": kind and kind.removesuffix("s")}
