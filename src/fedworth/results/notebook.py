"""A result as a notebook shows it."""

from collections.abc import Iterable, Sequence
from html import escape

from fedworth.results.figures import value_plot
from fedworth.results.parts import Member, figure_format
from fedworth.text import legible


def notebook_html(
    members: Sequence[Member], metric: str | None, above: Iterable[object], below: Iterable[object]
) -> str:
    """The values as a table and a plot, between paragraphs."""
    figure = figure_format(members)

    def tagged(tag: str, texts: Iterable[object]) -> str:
        return "".join(
            f"<{tag}><bdi>{escape(legible(text))}</bdi></{tag}>" for text in texts if text is not None
        )

    rows = "".join(
        f"<tr>{tagged('th', [member.client])}"
        + tagged("td", [figure(member.value), " to ".join(map(figure, member.interval))])
        + tagged("td", [f"{member.share.value:z.1%}" if member.share else "none"])
        + "</tr>"
        for member in members
    )
    header = tagged("th", ["Member", "Value", "95% interval", "Share"])
    # The classes keep Jupyter from reading a name such as $x$ as mathematics.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore">{tagged("p", above)}'
        '<div style="display:flex;flex-wrap:wrap;gap:1em 2em;align-items:flex-start">'
        f'<div style="max-height:30em;overflow:auto"><table><thead><tr>{header}</tr></thead>'
        f"<tbody>{rows}</tbody></table></div>"
        f"{value_plot(members, metric).svg()}</div>{tagged('p', below)}</div>"
    )
