site_name: riemtorch
site_description: Riemannian optimization for PyTorch
strict: true
theme: {name: readthedocs, highlightjs: false, navigation_depth: 2}
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
extra_css: [pygments.css, style.css]
markdown_extensions:
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
watch: [README.md, riemtorch]
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            filters: public
            line_length: 100
            merge_init_into_class: true
            separate_signature: true
            show_root_toc_entry: false
            show_source: false

nav:
  - Home: index.md
  - Embed a hierarchy:
      - Tutorial: tutorials/hierarchy.md
      - embeddings.md
      - edge-files.md
      - embedding-tools.md
      - graphs.md
      - cones.md
  - Constrain a network:
      - Tutorial: tutorials/network.md
      - constraining.md
      - torch-optimizers.md
      - layers.md
      - normalization.md
      - spd-networks.md
      - training-helpers.md
  - Train with PSGD:
      - Tutorial: tutorials/psgd.md
      - psgd.md
      - choosing.md
      - optimizers.md
      - preconditioners.md
      - solvers.md
  - Reference:
      - manifolds.md
      - examples.md
      - geoopt.md
      - samplers.md
      - pytorch.md
      - distributed.md
      - gpu.md
      - performance.md
      - extending.md
      - architecture.md
      - CHANGELOG.md
  - API reference:
      - reference/riemtorch.md
      - reference/manifolds.md
      - reference/optim.md
      - reference/nn.md
      - reference/samplers.md
      - reference/embed.md
      - reference/linalg.md
      - reference/kernels.md
