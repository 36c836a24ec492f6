site_name: sennit
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
markdown_extensions: [pymdownx.superfences]
hooks: [docs/site_hooks.py]
exclude_docs: |
  /*.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Tutorials:
      - tutorials/table.md
      - tutorials/memes.md
      - tutorials/search.md
      - tutorials/chat.md
      - tutorials/plugin.md
  - Data:
      - your-data.md
      - sources.md
      - remote-files.md
      - fields.md
      - labels.md
      - media.md
      - bad-rows.md
      - caches.md
      - loader.md
  - Training:
      - configs.md
      - doctor.md
      - training.md
      - resuming.md
      - run-folder.md
      - time.md
      - trackers.md
      - gpus.md
      - scaling.md
  - Judging a model:
      - report.md
      - evaluating.md
      - comparing.md
      - sweeps.md
      - audits.md
  - Tables:
      - tables.md
      - regression.md
      - rare-classes.md
      - ensemble.md
  - Tasks and models:
      - tasks.md
      - models.md
      - architectures.md
      - regions.md
      - starting-from-a-run.md
      - pretraining.md
      - several-tasks.md
      - recipes.md
      - from-mmf.md
  - Language models:
      - language.md
      - fine-tuning.md
      - chats.md
      - generation.md
      - preferences.md
  - Using a model:
      - predicting.md
      - explaining.md
      - searching.md
      - pretrained.md
      - serving.md
      - onnx.md
      - exporting.md
  - Extending:
      - extending.md
      - extending-metrics.md
      - extending-tasks.md
      - extending-models.md
      - extending-data.md
      - extending-protocols.md
  - Reference:
      - config.md
      - api.md
      - troubleshooting.md
      - results.md
      - performance.md
      - architecture.md
