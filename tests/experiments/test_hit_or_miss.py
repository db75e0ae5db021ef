import re
import shutil

import pytest
from cli_helpers import read_summary, run_cli
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium")


def test_user_integrand_with_sobol_points_matches_quadrature(tmp_path):
    flags = "--integrand=user_code:ramp", "--a=0", "--b=2", "--c=1", "--sampler=sobol"
    flags += "--num_samples=4096", f"--workdir={tmp_path}"
    assert run_cli("--experiment=hit_or_miss", *flags) == 0
    summary = read_summary(tmp_path)
    assert summary["true_area"] == pytest.approx(1)
    assert abs(summary["integral"]["value"] - 1) < 4 * summary["integral"]["stderr"] < 0.03


def read_explorer(page):
    """Returns the run number, point count, area and canvas image that `page` displays."""
    numbers = re.findall(r"\d+(?:\.\d+)?", page.inner_text("#estimate"))
    run_number, _, hit_count, point_count, area, _, low, high, _ = map(float, numbers)
    assert area == pytest.approx(hit_count / point_count, rel=1e-3)
    assert low <= area <= high
    image = page.evaluate("document.getElementById('points').toDataURL()")
    return run_number, point_count, area, image


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="chromium is not on the PATH")
def test_interactive_report_works_offline(tmp_path):
    flags = "--integrand=square", "--num_samples=3000", f"--workdir={tmp_path}"
    assert run_cli("--experiment=hit_or_miss", *flags) == 0
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])
        page, errors, urls = browser.new_page(offline=True), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        initial = read_explorer(page)
        page.press("#count", "End")
        all_points = read_explorer(page)
        page.click("#next-run")
        next_run = read_explorer(page)
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
    assert (initial[0], all_points[:2], next_run[:2]) == (1, (1, 3000), (2, 3000))
    assert initial[1] < 3000
    assert abs(all_points[2] - 1 / 3) < 0.035
    assert len({initial[3], all_points[3], next_run[3]}) == 3
    assert not errors
    assert all(url.startswith(("file:", "data:")) for url in urls)
