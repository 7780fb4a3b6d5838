"""Renders HTML pages from Jinja templates, which extend templates/base.html. Every value is escaped."""

from functools import cache

import numpy as np
from jinja2 import Environment, PackageLoader


def format_number(value: float) -> str:
    """Return `value` with three significant digits and no exponent."""
    return np.format_float_positional(value, precision=3, fractional=False, trim="-")


@cache
def _create_environment() -> Environment:
    environment = Environment(loader=PackageLoader(str(__package__)), autoescape=True)
    environment.filters["number"] = format_number
    return environment


def render_page(template_name: str, title: str, **values: object) -> str:
    return _create_environment().get_template(template_name).render(title=title, **values)
