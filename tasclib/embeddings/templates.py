"""Prompt templates. `{}` is the placeholder for a name."""

from collections.abc import Sequence

from tasclib.errors import InputError

SINGLE_TEMPLATE = "a photo of a {}."
# Plain wordings that extend open_clip's 80 ImageNet templates, many of which describe art and image defects.
ADDITIONAL_TEMPLATES = (
    *("{}", "{}.", "a {}.", "the {}.", "one {}.", "my {}.", "some {}.", "this {}.", "another {}."),
    *("this is a {}.", "here is the {}.", "look at that {}.", "it is called a {}.", "an example of a {}."),
    *("a typical {}.", "an ordinary {}.", "a kind of {}.", "a real {}.", "a used {}.", "a new {}."),
    *("a picture showing a {}.", "an image showing the {}.", "a snapshot of a {}.", "a shot of the {}."),
    *("a photograph with a {} in it.", "a phone picture of a {}.", "a stock image of a {}."),
    *("a catalogue image of a {}.", "a video frame showing a {}.", "an amateur photo of a {}."),
    *("a front view of a {}.", "a side view of a {}.", "an overhead view of a {}.", "a detail of a {}."),
    *("an indoor photo of a {}.", "an outdoor photo of a {}.", "an everyday scene with a {}."),
    *("an illustration of a {}.", "an icon of a {}.", "someone showing a {}."),
)


def get_templates(templates: str | Sequence[str]) -> list[str]:
    """Return the templates of a named set ("all", "openai" or "single"), or a custom list unchanged."""
    if templates == "single":
        return [SINGLE_TEMPLATE]
    if not isinstance(templates, str):
        return list(templates)
    from open_clip import OPENAI_IMAGENET_TEMPLATES

    return [template("{}") for template in OPENAI_IMAGENET_TEMPLATES] + list(
        ADDITIONAL_TEMPLATES if templates == "all" else ()
    )


def check_templates(templates: Sequence[str]) -> None:
    """Raise an InputError if `templates` is empty or one of them has no placeholder."""
    if not templates:
        raise InputError("templates is empty")
    for template in templates:
        if not isinstance(template, str) or "{}" not in template:
            raise InputError(f"The template {template!r} has no {{}} to mark where the name goes")


def fill_template(template: str, name: str) -> str:
    """Replace each placeholder in `template` with `name`."""
    return template.replace("{}", name)
