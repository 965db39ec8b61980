"""The settings of the task, of the encoder, and of the stages that methods share. docs/settings.md explains them."""

from tasclib.errors import InputError
from tasclib.settings.fields import Parameters, between, get_fields, one_of

PAPER_MODEL = "ViT-B-16-quickgelu"
WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
TEMPLATE_SETS = ("all", "openai", "single")
LOCAL_DIR, HF_HUB, TIMM = "local-dir:", "hf-hub:", "timm:"
PRECOMPUTED = "precomputed"  # the `model` of a benchmark that is given as embeddings


class TaskSettings(Parameters):
    """Which images of a benchmark are the source and the target."""

    dataset: str = "office31"  # a name, or a directory laid out as <domain>/<class>/
    scenario: str = "OPDA"  # or counts of shared/source-private/target-private classes, as "10/5/8"
    source: str = ""  # empty for that of the data set's first task
    target: str = ""
    class_order: int = between(0, 0)  # 0 is the published or sorted order; another value seeds a shuffle


class RunOptions(Parameters):
    """Which method runs, and how."""

    method: str = "tasc"
    preset: str = one_of("fast", "short", "paper")
    seed: int = between(0, 0, 2**31 - 1)


class Encoder(Parameters):
    """The model that embeds images and words."""

    model: str = PAPER_MODEL  # an architecture, "hf-hub:NAME", "local-dir:PATH", "timm:NAME" or "precomputed"
    pretrained: str = "openai"  # a tag of that architecture, or a file of weights
    preprocessing: str = ""  # for a file of weights: the tag whose image preprocessing they were trained with
    precision: str = one_of("auto", "float", "bfloat16", "float32", "int8")

    @property
    def brings_weights(self) -> bool:
        """Whether `model` names a whole checkpoint, and not an architecture."""
        return self.model.startswith((LOCAL_DIR, HF_HUB)) or not self.has_text_encoder

    @property
    def has_text_encoder(self) -> bool:
        """Whether the model embeds words as well as images."""
        return not (self.model.startswith(TIMM) or self.model == PRECOMPUTED)

    @property
    def has_weights_file(self) -> bool:
        """Whether `pretrained` names a file, and not a tag."""
        return self.pretrained.endswith(WEIGHT_SUFFIXES)

    @property
    def title(self) -> str:
        """The encoder's name in tables."""
        return self.model if self.brings_weights else f"{self.model.removesuffix('-quickgelu')}/{self.pretrained}"

    def check(self) -> None:
        if self.brings_weights and self.pretrained:
            raise InputError(f"model={self.model!r} brings its own weights, so it has no use for pretrained")
        if self.preprocessing and not self.has_weights_file:
            raise InputError("preprocessing applies only where pretrained is a file of weights")
        if self.model == PRECOMPUTED and self.precision != "auto":
            raise InputError(f"precision={self.precision!r} has no effect with model={PRECOMPUTED!r}. Leave it out.")


COMMON_GROUPS = (TaskSettings, RunOptions, Encoder)  # every run has these
COMMON_SETTINGS = {name: group for group in COMMON_GROUPS for name in get_fields(group)}


class Prompts(Parameters):
    """For methods that embed the class names."""

    templates: str = one_of(*TEMPLATE_SETS)


class NounBank(Prompts):
    """For methods that embed all candidate nouns too."""

    bank: str = one_of("quick", "exact")


class Diversity(Parameters):
    """The weight that the search and the refinement share."""

    lambda_div: float = between(0.6, 0, 100)  # of L_div in Eq. 6


class Search(Diversity, NounBank):
    """Algorithm 1."""

    K0: int = between(100, 1, 10_000)
    gamma_ent: float = between(0.3, 0, 100)
    candidates: int = between(300, 1, 10_000)
    rounds: int = between(20, 1, 1_000)
    warm_rounds: int = between(5, 0)  # rounds in which nothing is discarded
    search_tau: float = between(0.01, 1e-3, 10)
    search_images: int = between(5_000, 1)
    normalise_loss: bool = True  # divide Eq. 6 by ln K in the search
    normalise_entropy: bool = True  # divide by ln(prototypes) in the gamma_ent test

    def check(self) -> None:
        if self.rounds <= self.warm_rounds:
            raise InputError(
                f"rounds={self.rounds} must exceed warm_rounds={self.warm_rounds}, or the search never discards a "
                "centre. Raise rounds, or lower warm_rounds."
            )


class TascLossParameters(Diversity):
    """The loss of Eq. 11."""

    tau: float = between(0.02, 1e-3, 10)  # also the temperature of UniMS
    target_weight: float = between(1.0, 0, 100)  # of L_TASC
    label_smoothing: float = between(0.1, 0, 1)


class Schedule(Parameters):
    """The training loop, for methods that train heads on frozen embeddings."""

    optimiser: str = one_of("adam", "nesterov", "momentum")
    decay: str = one_of("none", "inverse", "cosine")
    steps: int = between(600, 0, 1_000_000)
    warmup_steps: int = between(0, 0)
    lr: float = between(3e-4, 1e-12)
    weight_decay: float = between(0.0, 0)
    batch_size: int = between(64, 2, 4_096)  # per domain


class Training(Schedule):
    """The training loop, for methods that adapt the encoder too."""

    rank: int = between(16, 0, 512)  # 0 leaves the cached embeddings as they are
    source_augmentation: str = one_of("mild", "strong")  # of source pixels under LoRA; "strong" is the authors'
