repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff check
        entry: ruff check --fix
        language: python
        additional_dependencies: [ruff==0.17.8]
        types: [python]
      - id: format
        name: ruff format
        entry: ruff format
        language: python
        additional_dependencies: [ruff==0.17.8]
        types: [python]
