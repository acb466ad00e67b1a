"""`v1-0.1.0/page/` has two jobs of that release's web page: a `check` that finished, then a `prepare` that failed."""

import shutil

from tests.ui.serving import Workspace, all_jobs


def test_the_page_reads_its_earlier_jobs(releases, tmp_path):
    failed, finished = all_jobs(Workspace(shutil.copytree(releases / "v1-0.1.0/page", tmp_path / "page")))
    assert finished.words == ["check", "--model", "tiny", "--data", "clips", "--json"]
    assert (finished.state, finished.subject, finished.about) == ("Finished", "clips", {"seen_as": "tiny"})
    assert len(finished.result()["items"]) == 3
    assert (failed.state, failed.subject, failed.about) == ("Failed", "dataset", {"raw": "absent"})
    assert "absent does not exist" in failed.error
