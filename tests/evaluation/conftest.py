import json

import pytest
from typer.testing import CliRunner

from wmcg_nnunet.cli import app


@pytest.fixture
def run_report(tmp_path, monkeypatch):
    """Run `wmcg report` in this process, in `tmp_path`, and return the content of report.json."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, draw_images=False):
        with pytest.MonkeyPatch.context() as patch:
            if not draw_images:  # the images take most of a small report's time
                patch.setattr("wmcg_nnunet.evaluation.report.page.WORST_CASE_COUNT", 0)
                patch.setattr("wmcg_nnunet.evaluation.report.page.encode_png", lambda save: "")
            result = CliRunner().invoke(app, ["report", *map(str, arguments), "-o", "out"], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads((tmp_path / "out/report.json").read_text())

    return run
