# conda env create -f environment.yml && conda activate tasclib
# The dependencies and their lowest tested versions are declared once, in pyproject.toml.
name: tasclib
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  - pip:
      - --editable .[dev]
