"""The application for a user's own images. The research code never imports this package."""

import pandas as pd

# With pyarrow installed, pandas would store strings in Arrow, which can't hold a file name that is not valid UTF-8.
pd.set_option("mode.string_storage", "python")
