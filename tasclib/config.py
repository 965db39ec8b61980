"""`Config`: one run's task, encoder and method parameters, under flat names. docs/settings.md explains them."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, cast

from tasclib.errors import InputError, format_truncated_list, make_unknown_name_error
from tasclib.settings import defaults, method_files
from tasclib.settings.fields import Field, Parameters, create_group, get_fields, validate_field
from tasclib.settings.groups import (
    COMMON_SETTINGS,
    LOCAL_DIR,
    WEIGHT_SUFFIXES,
    Encoder,
    NounBank,
    RunOptions,
    TaskSettings,
)
from tasclib.settings.methods import ALL_PRESETS, METHODS, MethodSpec, is_method_file
from tasclib.settings.plus import PLUS_TEXT_PARTS
from tasclib.utils.storage import resolve_user_path

IDENTITY = ("dataset", "scenario", "source", "target", "method", "preset", "seed")


def get_method_spec(method: str) -> MethodSpec:
    """Return the description of a built-in method, or of the method file at the path `method`."""
    if is_method_file(method):
        return method_files.get_file_spec(method)
    if method not in METHODS:
        raise make_unknown_name_error("method", method, METHODS)
    return METHODS[method]


def method_accepts_parameter(method: str, name: str) -> bool:
    """Return whether a run of `method` has the setting `name`."""
    return name in COMMON_SETTINGS or name in get_fields(get_method_spec(method).parameters)


class _Context(NamedTuple):
    """What a run's defaults depend on besides its settings."""

    has_task: bool = True
    class_count: int = 0
    training_set: str | None = None  # None where the data set's name decides


class Config:
    """Frozen, validated settings: `Config(K0=150)`. A missing or None value takes its default.

    Every setting is an attribute. A stage that a method calls without declaring its parameters reads their
    defaults, and they can't be set.

    Attributes
    ----------
    task : the benchmark task, or None for a user's own images.
    encoder : the model that embeds images and words.
    spec : the method's title, version and presets.
    parameters : the method's parameters.
    class_count : the number of source classes that the defaults allow for; 0 until `with_class_count` sets it.
    training_set : the training set of TASC+ whose images the task has, "" for none, or None if not yet compared.
    """

    task: TaskSettings | None
    encoder: Encoder
    spec: MethodSpec
    parameters: Parameters
    class_count: int
    training_set: str | None
    _context: _Context
    _overrides: dict[str, Any]
    _defaults: Mapping[str, Any]
    _values: dict[str, Any]

    def __init__(self, **settings: Any) -> None:
        self._resolve(*_validate_settings(settings), _Context())._check()

    @classmethod
    def from_dict(
        cls,
        values: Mapping[str, Any],
        classes: int,
        file_defaults: Mapping[str, Any] | None = None,
        training_set: str | None = None,
    ) -> Config:
        """Restore the settings of a record or a saved model, without validation. No method file is executed.

        Parameters
        ----------
        values : the result of `to_dict`. Settings that the method does not take are dropped.
        classes, training_set : the stored `class_count` and `training_set`.
        file_defaults : the result of `get_file_defaults`, which replaces a method file's declaration.
        """
        method = values["method"]
        if is_method_file(method):
            spec = _create_stored_spec(Path(method).stem, tuple((file_defaults or {}).items()))
        else:
            spec = get_method_spec(method)
        fields = get_fields(spec.parameters)
        overrides = {name: value for name, value in values.items() if name in COMMON_SETTINGS or name in fields}
        return cls.__new__(cls)._resolve(overrides, spec, _Context("dataset" in values, classes, training_set))

    def _resolve(self, overrides: dict[str, Any], spec: MethodSpec, context: _Context) -> Config:
        """Initialize this instance with `overrides` on top of the defaults."""
        default_values = defaults.resolve_defaults(
            cast(type, spec.parameters),
            tuple(spec.fast.items()),
            overrides.get("dataset", TaskSettings.dataset) if context.has_task else "",
            overrides.get("preset", RunOptions.preset),
            overrides.get("model", Encoder.model),
            context.class_count,
            context.training_set,
        )
        values = default_values | overrides
        if not context.has_task:
            values = {name: value for name, value in values.items() if name not in get_fields(TaskSettings)}
        vars(self).update(spec=spec, class_count=context.class_count, training_set=context.training_set)
        vars(self).update(_context=context, _overrides=overrides, _defaults=default_values, _values=values)
        vars(self).update(encoder=self.select(Encoder), parameters=self.select(spec.parameters))
        vars(self).update(task=self.select(TaskSettings) if context.has_task else None)
        return self

    def _copy(self, overrides: dict[str, Any], **context: Any) -> Config:
        return Config.__new__(Config)._resolve(overrides, self.spec, self._context._replace(**context))

    def _check(self) -> Config:
        """Raise `InputError` for values that are valid alone but not together."""
        if self.preset not in self.spec.presets:
            presets = format_truncated_list(self.spec.presets)
            raise InputError(f"preset={self.preset!r}: {self.method} runs with {presets} only")
        if self.preset != "fast" and self.rank == 0:
            raise InputError(f"rank=0 leaves preset={self.preset!r} nothing to train")
        if self.preset == "fast" and self.source_augmentation != self._defaults["source_augmentation"]:
            raise InputError(
                f"source_augmentation={self.source_augmentation!r} has no effect under preset='fast', which trains on "
                "embeddings. Leave it out, or use preset='short' or 'paper'."
            )
        if not self.encoder.has_text_encoder:
            self._check_without_text()
        self.encoder.check()
        self.parameters.check()
        return self

    def _check_without_text(self) -> None:
        """Raise `InputError` for a method or a setting that needs a text encoder."""
        cause = f"needs a text encoder, which model={self.model!r} lacks"
        if self.spec.needs_names:
            alternatives = ", ".join(name for name, spec in METHODS.items() if not spec.needs_names)
            raise InputError(f"method={self.method!r} {cause}. Use a CLIP or SigLIP model, or one of: {alternatives}.")
        if self.preset != "fast":
            raise InputError(f"preset={self.preset!r} trains LoRA on CLIP, so it {cause}. Use preset='fast'.")
        for name in get_fields(NounBank).keys() & self.get_changed_settings().keys():
            raise InputError(f"{name}={self._values[name]!r} {cause}. Leave it out.")
        for part in set(str(self._values.get("without")).split("+")) & set(PLUS_TEXT_PARTS):
            raise InputError(f"without={part!r} has no effect: that part {cause}. Leave it out.")

    def select[Group: Parameters](self, group: type[Group]) -> Group:
        """Return the values of the settings that `group` declares, which is all that one stage needs."""
        return group(**{name: self._values[name] for name in get_fields(group)})

    def to_dict(self) -> dict[str, Any]:
        """Return every setting of this run, by its flat name."""
        groups = (self.task or Parameters(), self.select(RunOptions), self.encoder, self.parameters)
        return {name: value for group in groups for name, value in vars(group).items()}

    def get_changed_settings(self) -> dict[str, Any]:
        """Return the settings that differ from the defaults for this task, method and preset."""
        settings = self.to_dict().items()
        return {name: value for name, value in settings if name not in IDENTITY and value != self._defaults[name]}

    def get_explicit_settings(self) -> dict[str, Any]:
        """Return the settings in `IDENTITY` and the changed ones, which together specify this run."""
        return {name: self._values[name] for name in IDENTITY if name in self._values} | self.get_changed_settings()

    def is_explicit(self, name: str) -> bool:
        """Return whether the setting `name` was passed, even with its default value."""
        return name in self._overrides

    def get_file_defaults(self) -> dict[str, Any]:
        """Return the defaults of a method file's parameters for `from_dict`. Empty for a built-in method."""
        names = get_fields(self.spec.parameters) if is_method_file(self.method) else ()
        return {name: self._defaults[name] for name in names}

    def replace(self, **changes: Any) -> Config:
        """Return a validated copy with `changes`."""
        context = self._context._replace(training_set=None) if "dataset" in changes else self._context
        return Config.__new__(Config)._resolve(*_validate_settings(self._overrides | changes), context)._check()

    def replace_unvalidated(self, **aliases: str) -> Config:
        """Return a copy with `aliases` for the same paths or precision. No file is read or executed."""
        return self._copy(self._overrides | aliases)

    def with_class_count(self, class_count: int, training_set: str | None = None) -> Config:
        """Return a copy whose defaults suit the data. Explicit values stay.

        Parameters
        ----------
        class_count : the number of source classes. `InputError` is raised if the method can't take that many.
        training_set : see the class's attributes. None keeps the present value.
        """
        training_set = self.training_set if training_set is None else training_set
        config = self._copy(self._overrides, class_count=class_count, training_set=training_set)
        if class_count > (limit := self.spec.max_class_count):
            alternatives = [name for name, spec in METHODS.items() if spec.max_class_count >= class_count]
            remedy = f"Use another method: {format_truncated_list(alternatives)}." if alternatives else "Merge classes."
            raise InputError(
                f"The source has {class_count:,} classes; the limit of {self.method} is {limit:,}. {remedy}"
            )
        if "K0" in get_fields(self.spec.parameters) and class_count > config.K0:
            raise InputError(f"K0={config.K0} is below the number of source classes, {class_count}")
        return config

    def without_task(self) -> Config:
        """Return what a method gets: the same values, without the settings that locate the images."""
        if self.task is None:
            return self
        settings = {name: value for name, value in self.to_dict().items() if name not in get_fields(TaskSettings)}
        return self._copy(settings, has_task=False, training_set=None)

    def drop_task_defaults(self) -> Config:
        """Return the same explicit settings without a task, so that no benchmark's defaults apply."""
        return self._copy(self._overrides, has_task=False, training_set=None)

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["_values"][name]
        except KeyError:
            raise AttributeError(f"This Config has no setting {name!r}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"A Config can't be changed. Use config.replace({name}=...).")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        return hash(frozenset(self.to_dict().items()))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the stored form, because a method file's classes can't be pickled."""
        return Config.from_dict, (self.to_dict(), self.class_count, self.get_file_defaults(), self.training_set)

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in self.get_explicit_settings().items())})"


def get_file_settings(values: Mapping[str, Any]) -> dict[str, Path]:
    """Return the paths of a method file, a weights file and a model directory in `values`, by setting."""
    method, pretrained, model = (str(values.get(name)) for name in ("method", "pretrained", "model"))
    paths = {
        "method": method if is_method_file(method) else None,
        "pretrained": pretrained if pretrained.endswith(WEIGHT_SUFFIXES) else None,
        "model": model.removeprefix(LOCAL_DIR) if model.startswith(LOCAL_DIR) else None,
    }
    return {name: Path(path).expanduser() for name, path in paths.items() if path}


def format_path_setting(name: str, path: Path | str) -> str:
    """Return the value of the setting `name` that points to `path`."""
    return f"{LOCAL_DIR}{path}" if name == "model" else str(path)


def resolve_file_settings(values: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """Return `values` with the paths of `get_file_settings` resolved against the directory `base`."""
    paths = {name: (base / path).resolve() for name, path in get_file_settings(values).items()}
    return {**values, **{name: format_path_setting(name, path) for name, path in paths.items()}}


def _validate_settings(settings: Mapping[str, Any]) -> tuple[dict[str, Any], MethodSpec]:
    """Validate each value alone. Return the converted values, without any None, and the method's description."""
    settings = {name: value for name, value in settings.items() if value is not None}
    paths = get_file_settings(settings)
    if Path(dataset := str(settings.get("dataset", ""))).name != dataset:
        paths["dataset"] = Path(dataset).expanduser()
    for name, path in paths.items():
        if (resolved_path := resolve_user_path(path)).exists() and not path.exists():
            settings[name] = format_path_setting(name, resolved_path)

    method = validate_field(RunOptions, "method", settings.get("method", RunOptions.method))
    spec = get_method_spec(method)
    groups = dict.fromkeys(get_fields(spec.parameters), spec.parameters) | COMMON_SETTINGS
    for name in settings:
        if name not in groups:
            raise _make_unused_setting_error(name, method, spec)
    return {name: validate_field(groups[name], name, value) for name, value in settings.items()}, spec


@cache
def _create_stored_spec(title: str, file_defaults: tuple[tuple[str, Any], ...]) -> MethodSpec:
    group = create_group({name: Field(type(value), value) for name, value in file_defaults})
    group.__module__ = __name__  # outside tasclib.settings, so that no preset replaces these defaults
    return MethodSpec(title, group, presets=ALL_PRESETS)


def _make_unused_setting_error(name: str, method: str, spec: MethodSpec) -> InputError:
    parameter_names = list(get_fields(spec.parameters))
    accepting_methods = [other for other in METHODS if name in get_fields(METHODS[other].parameters)]
    if not accepting_methods:
        return make_unknown_name_error("parameter", name, [*COMMON_SETTINGS, *parameter_names])
    return InputError(
        f"{Path(method).name} does not use {name}, which is a parameter of {format_truncated_list(accepting_methods)}. "
        f"Leave it out. Its parameters are: {', '.join(parameter_names) or 'none'}."
    )
