"""The parameters of `tasc_plus`."""

from tasclib.errors import make_unknown_name_error
from tasclib.settings.groups import PAPER_MODEL, NounBank

PLUS_VERSION = 2  # raise it when the shipped weights are refitted, too
PLUS_MODEL = "ViT-B-16-SigLIP2"  # the default encoder in the estimator
PLUS_MODELS = (PAPER_MODEL, PLUS_MODEL)  # the weights are fitted on tasks of both
MIN_RELIABILITY = 0.7  # below this estimate of its blind score, a fit warns that it is unreliable
PLUS_PARTS = (
    *("duplicates", "whitening", "graph", "shift", "names", "wordnet", "kernel"),
    *("density", "priors", "views", "context", "share", "consensus"),
)
PLUS_TEXT_PARTS = ("names", "wordnet")  # the parts that need a text encoder
# The data sets whose labels its weights are fitted on. A run on one's images defaults to `left_out` = its name.
PLUS_TRAINING_SETS = (
    *("photoart50", "grocery", "cifar100", "gtsrb", "neu_defects"),
    *("trashnet", "seedlings", "mnist", "office31", "pacs"),
)


class TascPlusParameters(NounBank):
    """The method has one configuration. These serve its evaluation."""

    without: str = ""  # parts to switch off, joined by "+"
    left_out: str = ""  # use the weights that were fitted without this set; empty for those fitted on all

    def check(self) -> None:
        for part in filter(None, self.without.split("+")):
            if part not in PLUS_PARTS:
                raise make_unknown_name_error("part in `without`", part, PLUS_PARTS)
        if self.left_out and self.left_out not in PLUS_TRAINING_SETS:
            raise make_unknown_name_error("set in `left_out`", self.left_out, PLUS_TRAINING_SETS)
