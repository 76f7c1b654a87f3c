site_name: jaxem
site_description: The EM algorithm in JAX
theme: readthedocs
strict: true
nav:
  - index.md
  - fitting.md
  - batches.md
  - models.md
  - sequences.md
  - decisions.md
  - theory.md
  - custom-models.md
  - data-stack.md
  - gpu.md
  - scale.md
  - coming-from.md
  - benchmarks.md
  - architecture.md
  - reference.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_heading: true
            docstring_options:
              warnings: false
