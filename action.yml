name: torchmemlint
description: Report memory leaks in PyTorch code
branding:
  icon: cpu
  color: orange

inputs:
  paths:
    description: Files and folders to check, one on each line
    default: "."
  output-format:
    description: github (annotations), sarif, json, gitlab, full or concise
    default: github
  output-file:
    description: Write the report to this file
    default: ""
  args:
    description: More options for `torchmemlint check`, separated by spaces
    default: ""
  python-version:
    description: The Python that runs torchmemlint. The rest of the job keeps its own
    default: "3.13"

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false

    - name: Install torchmemlint
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/torchmemlint"
        bin="$RUNNER_TEMP/torchmemlint/bin"
        [ -d "$bin" ] || bin="$RUNNER_TEMP/torchmemlint/Scripts"
        "$bin/python" -m pip install --quiet "$GITHUB_ACTION_PATH"

    # Inputs go through the environment, so that the shell never runs them as code.
    - name: Run torchmemlint
      shell: bash
      env:
        PATHS: ${{ inputs.paths }}
        OUTPUT_FORMAT: ${{ inputs.output-format }}
        OUTPUT_FILE: ${{ inputs.output-file }}
        ARGS: ${{ inputs.args }}
      run: |
        bin="$RUNNER_TEMP/torchmemlint/bin"
        [ -d "$bin" ] || bin="$RUNNER_TEMP/torchmemlint/Scripts"
        command=("$bin/torchmemlint" check --no-cache --output-format "$OUTPUT_FORMAT")
        [ -z "$OUTPUT_FILE" ] || command+=(--output-file "$OUTPUT_FILE")
        set -f
        for word in $ARGS; do command+=("$word"); done
        command+=(--)
        while IFS= read -r path; do [ -z "$path" ] || command+=("$path"); done <<< "$PATHS"
        "${command[@]}"
