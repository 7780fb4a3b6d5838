"""The rows of review.csv and the page review.html, from the reviews of an output directory's masks."""

from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from wmcg_nnunet.inference.review.schema import Review
from wmcg_nnunet.pages import render_page

REVIEW_COLUMNS = ("case", "label", "organ", "score", "case_score", "flagged", "reasons")
MAX_OVERLAY_COUNT = 50  # later cases only link to their overlays
MAX_LABEL_COUNT = 8  # per case on the page


def list_review_rows(reviews: Mapping[str, Review]) -> list[dict[str, object]]:
    """Return a row for each case and label, least reliable first."""
    entries = [(case, review, label) for case, review in sorted(reviews.items()) for label in review.labels]
    rows = []
    for case, review, label in sorted(entries, key=lambda entry: (entry[2].score, entry[1].score)):
        values = " ".join(map(str, label.values))
        reasons = " ".join(review.reasons + label.reasons)
        cells = case, values, label.name, label.score, review.score, int(review.flagged), reasons
        rows.append(dict(zip(REVIEW_COLUMNS, cells, strict=True)))
    return rows


def render_review_page(reviews: Mapping[str, Review], overlays: Mapping[str, Path]) -> str:
    """Return the page. `overlays` holds each case's picture, which is in the page's directory."""
    cases = sorted(reviews.items(), key=lambda item: (not item[1].flagged, item[1].score, item[0]))
    return render_page(
        "review.html",
        "Masks to review",
        cases=cases,
        flagged_count=sum(review.flagged for review in reviews.values()),
        urls={case: quote(bytes(Path(path.name))) for case, path in overlays.items() if path.is_file()},
        overlay_count=MAX_OVERLAY_COUNT,
        label_count=MAX_LABEL_COUNT,
    )
