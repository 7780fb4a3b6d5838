site_name: wmcg-nnunet
site_description: MedNeXt with WMCG layers, as a plugin for nnU-Net v2
# Links end in .html, so the pages also open from a disk without a server.
use_directory_urls: false

theme:
  name: material
  font: false # the default fonts load from the network
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

hooks: [scripts/mkdocs_hooks.py]
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md, wmcg_nnunet]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

validation:
  omitted_files: warn
  absolute_links: warn
  anchors: warn

nav:
  - Start:
      - Overview: README.md
      - getting-started.md
  - Tasks:
      - data.md
      - partial-labels.md
      - checks.md
      - training.md
      - distributed.md
      - prediction.md
      - review.md
      - reports.md
      - audit.md
      - robustness.md
      - equivariance.md
      - library.md
      - paper.md
      - how-to.md
  - Reference:
      - trainers.md
      - settings.md
      - checkpoints.md
      - nnunet.md
      - commands.md
      - api.md
  - Background:
      - method.md
      - evidence.md
      - speed.md
  - Project:
      - CONTRIBUTING.md
      - development.md
      - CHANGELOG.md
