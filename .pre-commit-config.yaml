# The hook runs the locked tools in .venv, so it cannot disagree with CI.
repos:
  - repo: local
    hooks:
      - {id: lint, name: make lint, entry: make lint, language: system, pass_filenames: false}
