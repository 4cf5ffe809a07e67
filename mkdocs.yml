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
  - Home: index.md
  - Tutorial:
      - tutorial/first-model.md
      - tutorial/from-no-labels.md
  - How-to guides:
      - how-to/data.md
      - how-to/dicom.md
      - how-to/microscopy.md
      - how-to/labels.md
      - how-to/annotations.md
      - how-to/cross-validation.md
      - how-to/instances.md
      - how-to/tasks.md
      - how-to/accuracy.md
      - how-to/few-labels.md
      - how-to/fine-tuning.md
      - how-to/pretraining.md
      - how-to/designing.md
      - how-to/large.md
      - how-to/multi-gpu.md
      - how-to/export.md
      - how-to/extending.md
      - how-to/new-task.md
      - how-to/new-encoder.md
      - how-to/keras.md
      - how-to/nnunet.md
      - how-to/pytc.md
  - Reference:
      - reference/training.md
      - reference/prediction.md
      - reference/evaluation.md
      - reference/reports.md
      - reference/commands.md
      - reference/settings.md
      - reference/methods.md
      - reference/python.md
      - reference/formats.md
      - reference/medical-formats.md
      - reference/stored.md
      - reference/public-data.md
      - reference/credits.md
  - Explanation:
      - explanation/planning.md
      - explanation/architecture.md
      - explanation/benchmarks.md
      - explanation/limits.md
