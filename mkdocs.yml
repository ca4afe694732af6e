# The manual's site. scripts/docs builds it.
site_name: pthrs
site_description: Read any PyTorch checkpoint fast, without torch, running nothing in the file
strict: true
# So that the pages also open from a folder, with no server.
use_directory_urls: false

nav:
  - Overview: index.md
  - Installing: install.md
  - Guides:
      - guides/inspect.md
      - guides/load.md
      - guides/torch.md
      - guides/release.md
      - guides/ranks.md
      - guides/transform.md
      - guides/serve.md
      - guides/uploads.md
      - guides/recover.md
  - Reference:
      - reference/api.md
      - reference/torch.md
      - reference/cli.md
      - reference/defaults.md
      - reference/formats.md
      - reference/writing.md
      - reference/remote.md
  - About:
      - performance.md
      - alternatives.md
      - architecture.md
      - SECURITY.md
      - CHANGELOG.md
      - Licence: LICENSE.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  # It would be fetched from another site. Pygments highlights the code instead.
  highlightjs: false
extra_css: [site.css]

hooks: [scripts/docs_hooks.py]

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            # Read the source and import nothing, so that neither torch nor Rust is needed.
            allow_inspection: false
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
