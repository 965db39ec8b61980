"""A Jupyter panel that pages through a model's target images and corrects them by clicks."""

import html
import math
import os
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import ipywidgets as widgets
import pandas as pd
from IPython.display import HTML

from tasclib.app.estimator import TASC
from tasclib.app.estimator.answers import NO_NAME
from tasclib.app.inputs.corrections import KEY_COLUMN
from tasclib.app.outputs.changes import describe_label_changes
from tasclib.data.names import normalize_label
from tasclib.errors import InputError, format_truncated_list
from tasclib.reports.thumbnails import THUMBNAIL_SIZE, make_thumbnail_url

PAGE_SIZE = 24
REVIEW, CLASS, CONCEPT, CORRECTED = "review", "class", "concept", "corrected"
Group = tuple[str, str]  # one of those four kinds, and the name of the class or concept
_SLIDER_STEP_COUNT, _THUMBNAIL_CACHE_SIZE = 100, 2_000
_FIELD_OPTIONS = {"style": {"description_width": "initial"}, "layout": {"width": "400px"}}

# The status row and the captions have fixed heights, so that no change of text moves a card under the pointer.
_STYLE = """<style>
.tasc-card button, .tasc-card button:hover { background: transparent; box-shadow: none; }
.tasc-card button:hover:enabled { outline: 2px solid var(--jp-brand-color1, royalblue); }
.tasc-card .tasc-caption { height: 4em; overflow: hidden; line-height: 1.3; font-size: 12px; overflow-wrap: anywhere; }
.tasc-card .tasc-corrected b { color: var(--jp-success-color1, green); }
.tasc-status .widget-html-content { height: 2.8em; overflow-y: auto; line-height: 1.4; }
</style>"""


class _Card(widgets.GridBox):
    """A thumbnail and its prediction, under a transparent button."""

    def __init__(self, on_click: Callable[[Any], None]) -> None:
        self.content = widgets.HTML(layout={"grid_area": "card", "margin": "0"})
        self.button = widgets.Button(layout={"grid_area": "card", "width": "100%", "height": "100%", "margin": "0"})
        self.button.on_click(lambda _: on_click(self.path))
        self.path: Any = None
        layout = {"grid_template_areas": '"card"', "width": f"{THUMBNAIL_SIZE}px", "margin": "4px"}
        super().__init__([self.content, self.button], layout=layout | {"overflow": "visible"})
        self.add_class("tasc-card")

    def show_prediction(self, row: pd.Series, thumbnail_url: str) -> None:
        self.path, self.button.tooltip, self.layout.display = row.path, str(row.path), None
        alternative = html.escape(str(row.likeliest if row.rejected else row.runner_up))
        size = f"display:block;width:{THUMBNAIL_SIZE}px;height:{THUMBNAIL_SIZE}px;overflow:hidden"
        image = f'<img src="{thumbnail_url}" style="{size};object-fit:contain">'
        placeholder = f'<div style="{size}">{html.escape(_get_file_name(row.path))}</div>'
        caption = f"<b>{'✓ ' * int(row.is_corrected)}{html.escape(str(row.label))}</b> {row.score:.2f}<br>"
        caption += f"or {alternative}" if alternative else ""
        css_class = "tasc-caption tasc-corrected" if row.is_corrected else "tasc-caption"
        body = f'{image if thumbnail_url else placeholder}<div class="{css_class}">{caption}</div>'
        self.content.value = _disable_mathjax(body)


class Panel(widgets.VBox):
    """Page through each class and concept of a fitted model, and correct it by clicks.

    Parameters
    ----------
    model : the fitted estimator, which the panel changes in place.
    folder : the model's directory, to which every change is saved at once. With None, nothing is saved.
    """

    def __init__(self, model: TASC, folder: str | Path | None = None) -> None:
        self.model, self.directory = model, folder
        self._get_thumbnail_url = lru_cache(_THUMBNAIL_CACHE_SIZE)(make_thumbnail_url)
        self._is_updating = False
        self._pages: list[list[Any]] = []  # the paths on each page that has been shown
        self._page_index = 0
        self._unconfirmed_paths: list[Any] = []  # clicked with a label that would make a new class
        super().__init__([widgets.HTML(_STYLE), *self._create_rows()])
        self._update_controls()
        self._open_group()

    def _create_rows(self) -> list[widgets.Widget]:
        self.group = widgets.Dropdown(description="Show", style=_FIELD_OPTIONS["style"])
        self.previous = _create_button("Previous", lambda: self._show_page(self._page_index - 1))
        self.next = _create_button("Next", lambda: self._show_page(self._page_index + 1))
        self.refresh = _create_button("Refresh", self._open_group)
        self.label = widgets.Combobox(
            description="A click labels an image as", placeholder="its present label", **_FIELD_OPTIONS
        )
        self.undo = _create_button("Undo", self._undo_action)
        self.confirm = _create_button("Add class", self._confirm_class, button_style="warning")
        self.cancel = _create_button("Cancel", self._cancel_class)
        self.class_name = widgets.Text(description="Make this concept the class", **_FIELD_OPTIONS)
        self.accept = _create_button("Accept", self._accept_concept)
        self.slider = self._create_slider()
        self.position, self.counts = widgets.Label(), widgets.Label()
        self.status = widgets.HTML(layout={"width": "auto"}).add_class("tasc-status")
        self.cards = [_Card(self._label_image) for _ in range(PAGE_SIZE)]
        self.group.observe(lambda _: None if self._is_updating else self._open_group(), "value")
        self.slider.observe(lambda _: None if self._is_updating else self._set_threshold(), "value")
        self.label.observe(lambda _: self._cancel_class(), "value")
        self._set_unconfirmed([])
        return [
            widgets.HBox([self.group, self.previous, self.next, self.refresh, self.position]),
            widgets.HBox([self.slider, self.counts]),
            widgets.HBox([self.class_name, self.accept]),
            widgets.HBox([self.label, self.undo, self.confirm, self.cancel]),
            self.status,
            widgets.HBox(self.cards, layout={"flex_flow": "row wrap"}),
        ]

    def _create_slider(self) -> widgets.FloatSlider:
        scores = self.model.target_predictions().score
        low, high = (0.0, 1.0) if self.model.supports_feedback_ else (float(scores.min()), float(scores.max()))
        step = (high - low) / _SLIDER_STEP_COUNT
        return widgets.FloatSlider(
            description="Threshold", min=low, max=high, step=step, continuous_update=False, **_FIELD_OPTIONS
        )

    def _update_controls(self) -> None:
        """Read the model's predictions again. The selected group stays selected, even if it is now empty."""
        table = self.model.target_predictions()
        is_corrected = table[KEY_COLUMN].isin(self.model.corrections_[KEY_COLUMN])
        self._predictions = table.assign(is_corrected=is_corrected).set_index("path", drop=False).rename_axis(None)
        counts: dict[Group, int] = {(REVIEW, ""): 0} if self.model.supports_feedback_ else {}
        for name, status, count in self.model.summary_.itertuples(index=False):
            if count:
                counts[CONCEPT if status == "new" else CLASS, str(name)] = count
        if is_corrected.any():
            counts[CORRECTED, ""] = int(is_corrected.sum())
        selected = self.group.value or next(iter(counts))
        counts.setdefault(selected, 0)
        threshold = self.model.threshold_
        self._is_updating = True
        self.group.options = [(_format_group(group, count), group) for group, count in counts.items()]
        self.group.value = selected
        self.slider.value = table.score[~table.rejected].min() if threshold is None else threshold
        self._is_updating = False
        self.label.options = [*map(str, self.model.classes_), self.model.unknown_label_]
        self.counts.value = f"{(~table.rejected).sum():,} accepted, {table.rejected.sum():,} unknown"
        self.undo.disabled = self.model.last_action_ is None
        self.undo.tooltip = self.model.last_action_ or ""

    def _list_members(self) -> list[Any]:
        """Return the paths of the selected group, in order of decreasing doubt."""
        (kind, name), table = self.group.value, self._predictions
        if kind == REVIEW:
            return self.model.to_review(PAGE_SIZE).path.tolist()
        if kind == CORRECTED:
            return table.path[table.is_corrected].tolist()
        if kind == CLASS:
            members = table[~table.rejected & (table.label.map(str) == name)]
        else:
            members = table[table.rejected & (table.concept.replace("", NO_NAME) == name)]
        return members.sort_values("doubt", ascending=False, kind="stable").path.tolist()

    def _open_group(self) -> None:
        kind, name = self.group.value
        self.class_name.value = name if kind == CONCEPT else ""
        self._pages = []
        self._show_page(0)

    def _show_page(self, index: int) -> None:
        """Show a page. One that was shown before keeps its images, and a new one has members not yet shown."""
        members = self._list_members()
        shown = {path for page in self._pages for path in page}
        remaining = [path for path in dict.fromkeys(members) if path not in shown]
        if index >= len(self._pages):
            self._pages.append(remaining[:PAGE_SIZE])
            remaining = remaining[PAGE_SIZE:]
        self._page_index = index
        page_count = len(self._pages) + math.ceil(len(remaining) / PAGE_SIZE)
        self.previous.disabled, self.next.disabled = index == 0, index == page_count - 1
        self.position.value = f"Page {index + 1} of {page_count}"
        self.accept.disabled = self.class_name.disabled = self.group.value[0] != CONCEPT or not members
        for card, path in zip(self.cards, self._pages[index]):
            card.show_prediction(self._get_prediction(path), self._get_thumbnail_url(path))
        for card in self.cards[len(self._pages[index]) :]:
            card.layout.display = "none"

    def _get_prediction(self, path: Any) -> pd.Series:
        return self._predictions.loc[[path]].iloc[0]  # a list file may name an image twice

    def _label_image(self, path: Any) -> None:
        row = self._get_prediction(path)
        label = self.label.value.strip() or row.label
        if row.is_corrected and normalize_label(label) == normalize_label(row.label):
            return  # as in the second half of a double click
        try:
            is_new_class = self.model.is_new_class(label) and self.model.supports_feedback_
        except InputError as error:
            self._set_status(str(error))
            return
        if not is_new_class:
            self._correct_images([path], label)
            return
        self._set_unconfirmed(list(dict.fromkeys([*self._unconfirmed_paths, path])))
        file_names = format_truncated_list(map(_get_file_name, self._unconfirmed_paths))
        self._set_status(f'There is no class {label}. To create it for {file_names}, click "Add class".')

    def _set_unconfirmed(self, paths: list[Any]) -> None:
        self._unconfirmed_paths = paths
        for button in (self.confirm, self.cancel):
            button.disabled, button.layout.visibility = not paths, "visible" if paths else "hidden"

    def _confirm_class(self) -> None:
        self._correct_images(self._unconfirmed_paths, self.label.value.strip())

    def _cancel_class(self) -> None:
        if self._unconfirmed_paths:
            self._set_unconfirmed([])
            self._set_status("No class was added.")

    def _correct_images(self, paths: list[Any], label: Any) -> None:
        description = f"{format_truncated_list(map(_get_file_name, paths))} {'are' if paths[1:] else 'is'} {label}."
        labels = {self._get_prediction(path)[KEY_COLUMN]: label for path in paths}
        self._run_action(lambda: self.model.correct(labels), description)

    def _accept_concept(self) -> None:
        concept, name = self.group.value[1], self.class_name.value.strip()
        self._run_action(lambda: self.model.accept(concept, name), f"{concept} is now the class {name}.")

    def _set_threshold(self) -> None:
        threshold = self.slider.value
        self._run_action(lambda: setattr(self.model, "threshold_", threshold), f"The threshold is {threshold:.3g}.")

    def _undo_action(self) -> None:
        with redirect_stdout(None):  # `undo` prints what the status shows
            self._run_action(self.model.undo, f"Undid: {self.model.last_action_}.")

    def _run_action(self, action: Callable[[], object], description: str) -> None:
        """Change and save the model. An error is displayed, since a widget's callback would only log it."""
        self._set_unconfirmed([])
        try:
            before = self.model.target_predictions()
            with self.model.group_steps():  # discards the change if it can't be saved
                action()
                if self.directory:
                    self.model.save(self.directory)
                    description += " Saved."
            status = f"{description} {describe_label_changes(before, self.model.target_predictions())}"
        except InputError as error:
            status = str(error)
        self._update_controls()
        self._show_page(self._page_index)
        self._set_status(status)

    def _set_status(self, text: str) -> None:
        self.status.value = _disable_mathjax(html.escape(text))


def make_file_link(path: Path, text: str) -> HTML:
    """Return a link labelled `text` that opens `path` from a notebook in the working directory, and the full path."""
    path = path.resolve()
    is_same_drive = path.drive == Path.cwd().drive
    url = quote(os.fsencode(Path(os.path.relpath(path)).as_posix())) if is_same_drive else path.as_uri()
    link = f'<a href="{url}" target="_blank">{html.escape(text)}</a>'
    return HTML(_disable_mathjax(f"{link} (<code>{html.escape(str(path))}</code>)"))


def _create_button(description: str, on_click: Callable[[], None], **options: Any) -> widgets.Button:
    """Create a button that ignores clicks while it is disabled, such as the queued half of a double click."""
    button = widgets.Button(description=description, layout={"width": "90px"}, **options)
    button.on_click(lambda _: None if button.disabled else on_click())
    return button


def _format_group(group: Group, count: int) -> str:
    kind, name = group
    title = {CLASS: name, CONCEPT: f"new: {name}", CORRECTED: "Corrected"}
    return "Worth checking first" if kind == REVIEW else f"{title[kind]} ({count:,})"


def _disable_mathjax(markup: str) -> str:
    return f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'


def _get_file_name(path: Any) -> str:
    return os.path.basename(str(path))
