# `make docs` copies the pages to docs_dir, and builds the site.
site_name: Shardline
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [loader-py/python]
          options:
            docstring_section_style: list
            docstring_options: { warn_missing_types: false }
            filters: ["!^_", "^__(len|getitem|contains)__$"]
            inherited_members: [classes, length, tokens]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - Overview: README.md
  - Get started:
      - docs/use-the-loader.md
      - docs/migrate.md
  - Prepare data:
      - docs/train-in-place.md
      - docs/pack-a-dataset.md
      - docs/add-labels.md
      - docs/tokenise-text.md
      - docs/write-a-dataset.md
      - docs/filter-and-recaption.md
  - Train:
      - docs/train-on-images.md
      - docs/train-language-models.md
      - docs/train-on-chats.md
      - docs/train-on-speech-and-video.md
      - docs/train-on-clips.md
      - docs/train-robot-policies.md
      - docs/use-a-trainer.md
      - docs/choose-the-order.md
      - docs/resume-and-append.md
  - Scale up:
      - docs/train-on-many-gpus.md
      - docs/read-from-the-cloud.md
      - docs/cache-on-local-disk.md
      - docs/save-checkpoints.md
  - Solve a problem:
      - docs/find-bottlenecks.md
      - docs/troubleshooting.md
  - Reference:
      - docs/api.md
      - docs/guarantees.md
      - docs/performance.md
      - docs/pack-reference.md
      - docs/media-formats.md
      - docs/storage.md
      - docs/formats.md
      - docs/index-format.md
      - CHANGELOG.md
  - Change the code:
      - CONTRIBUTING.md
      - docs/architecture.md
