"""The files by which reeltrain knows its own folders. A scan for clips passes over a folder that has a mark."""

RUN_MARK = "reeltrain-run.json"
EXPERTS_MARK = "reeltrain-experts.json"
CACHE_MARK = "CACHEDIR.TAG"
PREVIEW_MARK = ".reeltrain-preview"
MARKS = (RUN_MARK, EXPERTS_MARK, CACHE_MARK, PREVIEW_MARK)

RUN_RECIPE = "recipe.yaml"
