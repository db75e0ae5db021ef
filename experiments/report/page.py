"""Renders a report as an HTML page and PNG files."""

import base64
import functools
import io
import re
from collections.abc import Mapping
from importlib import resources
from typing import Any

from mcvae import figure
from mcvae._core.errors import UsageError
from mcvae.runs import Report
from mcvae.runs.storage.directory import RunDirectory

# Display text for a metric's name, or for one word of it. summary.json has the names themselves.
_LABELS = {
    "ais_gain": "AIS's gain over importance sampling",
    "bdmc_lower": "lower bound on log p(x), simulated data",
    "bdmc_upper": "upper bound on log p(x), simulated data",
    "refinement_gain": "Laplace proposal's gain",
    "test_nll_refined": "test NLL, Laplace proposal",
    "bdmc_gap": "bound on the error of AIS",
    "best_step": "step of the selected model",
    "calls_of_f": "calls of f per example and step",
    "eval_particles": "particles for the NLL",
    "ms_per_step": "milliseconds per step",
    "share_with_dominant_weight": "fraction of examples with a dominant weight",
    "stderr_over": "standard errors are over",
    "mse": "squared error",
    "train": "training",
    **{word: word.upper() for word in ("ais", "elbo", "kl", "nll")},
}


def write_page(report: Report, directory: RunDirectory, settings: Mapping[str, Any]) -> None:
    """Writes `report` and `settings` to report.html, and each plot to a PNG, in `directory`."""
    images = {}
    for section in report.sections:
        if section.figure is not None:
            if not re.fullmatch(r"[\w-]+", section.name):
                raise UsageError(f"a section's name must be a file name stem, got {section.name!r}")
            png = io.BytesIO()
            section.figure.savefig(png, dpi=110, pil_kwargs={"compress_level": 3})
            directory.write(f"{section.name}.png", png.getvalue())
            images[section.name] = base64.b64encode(png.getvalue()).decode()
    page = _load_template("page.html").render(report=report, images=images, settings=settings)
    directory.write("report.html", page.replace(" +/- ", " \u00b1 "))


def render_markup(template_name: str, **values: Any) -> Any:
    """Returns markup for a `Section`, from a template in this package."""
    from markupsafe import Markup

    return Markup(_load_template(template_name).render(**values))


@functools.cache
def _load_template(name: str) -> Any:
    import jinja2

    text = (resources.files(__package__) / name).read_text("utf-8")
    return jinja2.Environment(autoescape=True, trim_blocks=True).from_string(text)


def build_metrics_table(metrics: Mapping[str, Any]) -> list[list[str]]:
    """Returns a header and a row for each of `metrics`. Each NLL is marked as an upper bound."""
    rows = ([format_label(n), "at most " * ("_nll" in n) + figure(x)] for n, x in metrics.items())
    return [["metric", "value"], *rows]


def format_label(name: str) -> str:
    """Returns the display text of the metric `name`."""
    return _LABELS.get(name) or " ".join(_LABELS.get(word, word) for word in name.split("_"))
