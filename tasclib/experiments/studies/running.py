"""Run the parts of a study that are not stored yet."""

from collections.abc import Callable, Sequence

import pandas as pd

from tasclib.errors import MissingDataError, make_unknown_name_error
from tasclib.experiments.results import Results
from tasclib.experiments.studies import files
from tasclib.settings.code_version import check_imported_code
from tasclib.settings.plus import PLUS_MODELS
from tasclib.utils import progress


def run_study(
    study: str, measure: Callable[[str, str], pd.DataFrame], results: Results, models: Sequence[str] = PLUS_MODELS
) -> None:
    """Measure and store each missing part of a study, so that it can resume. Skip a part whose images are absent.

    Parameters
    ----------
    study : "shapes" or "review".
    measure : returns the rows for a data set and a model: `measure_shapes` or `measure_review`.
    results : where the parts are stored.
    models : the encoders, from `PLUS_MODELS`.
    """
    for model in models:
        if model not in PLUS_MODELS:
            raise make_unknown_name_error("model of a study", model, PLUS_MODELS)
    parts = [(dataset, model) for model in models for dataset in files.DATASETS[study]]
    pending = [part for part in parts if not files.is_part_complete(results, study, *part)]
    print(f"{study}: {len(pending)} parts to do, {len(parts) - len(pending)} finished already")
    with progress.create_progress_bar("Data sets", len(pending)) as bar:
        for dataset, model in pending:
            check_imported_code("tasc_plus", "fast")
            try:
                files.write_study_part(results, study, dataset, model, measure(dataset, model))
            except MissingDataError as error:
                print(f"Skipping {dataset} with {model}: {error}")
            bar.update()
