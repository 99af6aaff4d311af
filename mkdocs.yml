site_name: mps-ports
site_description: Scientific PyTorch models on Apple GPUs, through Metal kernels
site_dir: build/site
# What a run of the notebook leaves beside it.
exclude_docs: |
  /data/
  /results/
# A broken link, a page outside the menu or a docstring that disagrees with its signature fails the build.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - admonition
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          # The source is read and not imported, so the build needs no framework.
          paths: [shared_ops, adapters, recipes, simulator]
          options:
            allow_inspection: false
            docstring_style: google
            extensions: [ci/_reference_names.py]
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Ports:
      - cell2location: cell2location.md
      - cell2location on your own slides: slides.md
      - scVI and scvi-tools: scvi.md
      - CAREamics: careamics.md
      - PyTorch Geometric: pyg.md
      - PointNet++ outside PyG: pointnet.md
      - YOLOX: yolox.md
      - Any convolutional network: networks.md
  - Using it:
      - Recipes: recipes.md
      - Unedited programs: programs.md
      - Troubleshooting: troubleshooting.md
      - Environment variables: environment.md
      - Compatibility: compatibility.md
      - Benchmarks: benchmarks.md
      - API reference: reference.md
  - Building on it:
      - Porting your own model: extending.md
      - Development: development.md
