site_name: Segwright
site_dir: build/site
theme:
  name: readthedocs
strict: true
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Tutorial:
      - tutorial/first-model.md
  - How-to guides:
      - how-to/accuracy.md
      - how-to/data.md
      - how-to/designing.md
      - how-to/export.md
      - how-to/extending.md
      - how-to/few-labels.md
      - how-to/instances.md
      - how-to/keras.md
      - how-to/labels.md
      - how-to/large.md
      - how-to/multi-gpu.md
      - how-to/nnunet.md
      - how-to/pretraining.md
      - how-to/pytc.md
      - how-to/tasks.md
  - Reference:
      - reference/commands.md
      - reference/credits.md
      - reference/evaluation.md
      - reference/formats.md
      - reference/medical-formats.md
      - reference/methods.md
      - reference/public-data.md
      - reference/python.md
      - reference/reports.md
      - reference/runs.md
      - reference/settings.md
      - reference/stored.md
  - Explanation:
      - explanation/architecture.md
      - explanation/benchmarks.md
      - explanation/limits.md
