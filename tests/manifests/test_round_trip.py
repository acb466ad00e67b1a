import csv
import io
import json
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from reeltrain.data.manifests.detect import read_dataset

CAPTIONS = st.text(st.sampled_from("ab \"',;|\t\n\\#{}:é猫🐈\u2028"), max_size=12)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(
    captions=st.lists(CAPTIONS, min_size=1, max_size=5),
    form=st.sampled_from([",", ";", "\t", "|", "json", "jsonl"]),
    names=st.permutations(["path", "caption"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_what_the_standard_library_writes_is_read_back(captions, form, names, encoding, line_end):
    rows = [{"path": f"clip {index}.mp4", "caption": caption} for index, caption in enumerate(captions)]
    text = io.StringIO()
    if form == "json":
        json.dump(rows, text, ensure_ascii=False, indent=1)
    elif form == "jsonl":
        text.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    else:
        writer = csv.DictWriter(text, names, delimiter=form, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    with tempfile.TemporaryDirectory() as folder:
        manifest = Path(folder) / "manifest"
        manifest.write_bytes(text.getvalue().replace("\n", line_end).encode(encoding))
        listing = read_dataset(manifest)
    found = [(Path(record.source.path).name, "".join(record.captions)) for record in listing.records]
    assert found == [(row["path"], row["caption"].strip()) for row in rows]
