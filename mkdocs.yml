site_name: optax_lamb
site_description: Optax optimizers that train a 16-bit model as if its weights were float32
site_dir: build/site
exclude_docs: |
  *.py
  __pycache__/
hooks:
  - docs/top_level_pages.py
  - docs/linked_names.py
watch: [optax_lamb, README.md, CHANGELOG.md, CONTRIBUTING.md]

nav:
  - Getting started:
      - Overview: README.md
      - getting-started.md
      - examples.md
      - language-model.md
  - Guides:
      - finetuning.md
      - precision.md
      - lamb.md
      - layerwise.md
      - large-models.md
      - chains.md
      - integrations.md
      - scaling.md
      - recipes.md
      - porting.md
      - troubleshooting.md
  - API:
      - All names: api.md
      - api-optimizers.md
      - api-transforms.md
      - api-layerwise.md
      - api-helpers.md
      - api-states.md
  - Reference:
      - accuracy.md
      - performance.md
      - state-format.md
      - limits.md
      - CHANGELOG.md
  - Development:
      - CONTRIBUTING.md
      - internals.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, toc.integrate]

extra_css: [tables.css]

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search:
      # With quotes and punctuation as separators, `split8` finds `master_weights="split8"`.
      separator: '[\s\-,:;!?=\[\](){}"''`/“”’]+|\.(?!\d)'
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 2
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_source: false
            separate_signature: true
            line_length: 90
            docstring_section_style: list
            members: false
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
