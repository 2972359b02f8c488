site_name: Inferry
strict: true
use_directory_urls: false
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

theme:
  name: readthedocs
  highlightjs: false  # It would load a script from another host.
  navigation_depth: 3

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true
      # These are the anchors that GitHub gives, so that the same links work there.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_", "^__version__$"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - Models:
          - writing-models.md
          - tabular.md
          - text-models.md
          - environments.md
          - storage.md
      - Calling:
          - python.md
          - batch.md
          - jobs.md
          - beam.md
          - ray.md
      - Operating:
          - console.md
          - deploying.md
          - managing.md
          - canaries.md
          - many-models.md
          - teams.md
          - observing.md
          - prediction-log.md
          - tuning.md
          - troubleshooting.md
      - Migrating:
          - triton.md
          - mlflow.md
          - mlserver.md
          - tensorflow-serving.md
          - clarifai.md
          - graphpipe.md
  - Reference:
      - commands.md
      - model-files.md
      - protocols.md
      - python-api.md
      - failures.md
      - security.md
      - formats.md
      - benchmarks.md
      - figures/benchmarks.md
      - architecture.md
      - changelog.md
