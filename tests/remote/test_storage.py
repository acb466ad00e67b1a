"""Reaching a URL: its credentials arrive at the server, and nowhere else."""

from base64 import b64decode

import pytest

from reeltrain.core import storage
from reeltrain.core.errors import ReeltrainError


@pytest.fixture(autouse=True)
def _no_credentials_yet(monkeypatch):
    monkeypatch.setattr(storage, "_credentials", {})


@pytest.mark.parametrize(
    ("given", "bare"),
    [
        ("s3://KEYID1:wJal/rXU+tnF@bucket/a", "s3://bucket/a"),
        ("s3://KEYID1:12/wJalrXU@bucket/a", "s3://bucket/a"),
        ("s3://bucket/a?X-Amz-Signature=wJalrXU", "s3://bucket/a"),
        ("https://me:p@wJalrXU@host:8080/a?sig=wJalrXU", "https://host:8080/a"),
        ("hf://hf_wJalrXU@alice/run", "hf://alice/run"),
        ("s3://bucket/shard-?.tar", None),
        ("s3://bucket/clips@2x/a:b@c", None),
        ("hf://datasets/alice/clips@refs/pr/1/a.tar", None),
        ("http://host:8080/clips@2x/a.mp4", None),
        ("http://[::1]:8080/a@b", None),
    ],
)
def test_only_credentials_are_taken_out_of_a_url(given, bare):
    assert storage.redacted(f"Cannot use {given!r} now") == f"Cannot use {bare or given!r} now"
    assert storage.public(given) == (bare or given)


def test_a_web_server_gets_each_files_own_credentials(web, proxy, tmp_path):
    for name in "abc":
        (tmp_path / name).write_text(name)
    seen = proxy(web(tmp_path))
    given = seen.url.replace("://", "://alice:open%2Fsesame@")
    urls = [storage.public(f"{given}/{name}?sig=signed%2B{name}") for name in "ab"]
    for url, name in zip([*urls, f"{seen.url}/c"], "abc", strict=True):
        system, path = storage.locate(url)
        assert (path, system.cat_file(path)) == (f"{seen.url}/{name}", name.encode())
    assert [request.path for request in seen.requests][:2] == ["/a?sig=signed+a", "/b?sig=signed+b"]
    assert {b64decode(request.headers["Authorization"][6:]) for request in seen.requests} == {b"alice:open/sesame"}

    seen.refuse = 1
    system, path = storage.locate(urls[0])
    with pytest.raises(storage.StorageError, match=r"/a failed 2 times: 503") as failure:
        storage.retried(lambda: system.cat_file(path), urls[0], attempts=2)
    assert "signed" not in str(failure.value)
    assert failure.value.__suppress_context__


def test_a_bucket_is_read_through_faults_with_the_key_in_its_url(s3, proxy):
    s3.write("a", content := bytes(range(256)))
    seen = proxy(s3, drop=0.2, refuse=0.1, seed=1)
    system, path = storage.locate(url := storage.public(s3.url.replace("://", "://OWNKEY:a/b@") + "/a"))
    for start in range(6):
        part = storage.retried(lambda start=start: system.cat_file(path, start=start, end=start + 9), url)
        assert part == content[start : start + 9]
    assert {request.fault for request in seen.requests} > {None}
    assert all("Credential=OWNKEY/" in request.headers["Authorization"] for request in seen.requests)
    with pytest.raises(FileNotFoundError):
        storage.retried(lambda: system.cat_file(f"{path}-missing"), url)


@pytest.mark.parametrize(("url", "message"), [("s4://a/b", "Use s3, gs"), ("s3://a/b?region=x", "does not take")])
def test_an_address_that_cannot_work_is_refused(url, message):
    with pytest.raises(ReeltrainError, match=message):
        storage.locate(url)
