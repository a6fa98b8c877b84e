# --force-exclude is in `entry` because users replace `args`.
# One process does all the files, as it starts its own workers and shares imported modules among them.
- id: torchmemlint
  name: torchmemlint
  description: Report memory leaks in PyTorch code
  entry: torchmemlint check --force-exclude
  language: python
  types_or: [python, jupyter]
  require_serial: true
  minimum_pre_commit_version: "2.9.2"

- id: torchmemlint-fix
  name: torchmemlint (fix)
  description: Apply the safe fixes for memory leaks in PyTorch code, and report the rest
  entry: torchmemlint check --force-exclude --fix
  language: python
  types_or: [python, jupyter]
  require_serial: true
  minimum_pre_commit_version: "2.9.2"
