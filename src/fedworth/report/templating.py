"""The pages' templates. Each page is one HTML file with no script, and nothing to fetch."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from fedworth.report import explanations, words
from fedworth.text import legible


@cache
def template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader("fedworth.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda shown: shown if isinstance(shown, Markup) else legible(shown),
    )
    environment.globals |= {"words": words, "explanations": explanations}
    environment.filters |= {"money": words.money, "grouped": "{:,}".format, "percent": "{:z.1%}".format}
    return environment.get_template(name)
